"""Stored schedules and their occurrences."""
