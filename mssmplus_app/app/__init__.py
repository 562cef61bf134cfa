"""The command line, its ``Settings`` and the two analysis levels. Nothing outside this package knows them."""
