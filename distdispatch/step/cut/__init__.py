"""Turns a graph that was traced for one device into one that gives the same result from shards."""
