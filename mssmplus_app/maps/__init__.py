"""From a question to its effect maps, clusters and regional tables."""
