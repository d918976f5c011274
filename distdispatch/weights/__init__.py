"""Inspect, merge and load weight files."""
