"""A file per format: how to read it and, for four of them, how to write it."""
