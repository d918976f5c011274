"""Writes trained entries as one SavedModel."""
