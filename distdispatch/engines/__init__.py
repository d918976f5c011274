"""Runs traced code on the devices: the two engines, and the tracing that they share."""
