"""The settings of a queue."""
