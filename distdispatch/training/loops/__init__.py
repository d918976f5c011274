"""Ways to run consecutive steps."""
