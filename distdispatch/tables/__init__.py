"""Reads and writes files of rows, as people save them. Nothing here needs TensorFlow."""
