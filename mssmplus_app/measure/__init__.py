"""From one reconstruction to its maps, volumes and quality figures."""
