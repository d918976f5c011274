"""From the user's sources to each entry's next batch."""
