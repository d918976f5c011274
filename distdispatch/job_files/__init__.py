"""Turns a TOML file and the labelled files that it names into a Job. It needs the `text` extra."""
