"""Writes several weights files into one."""
