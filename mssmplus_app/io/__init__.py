"""Everything that knows a file name or a file format."""
