"""The Dispatcher: picks an entry and calls it across the devices."""
