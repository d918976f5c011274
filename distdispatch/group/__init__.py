"""Trains several models at once, a thread each, while serving them."""
