"""Storing jobs and changing their state."""
