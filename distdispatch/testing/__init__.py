"""The multi-device test harness."""
