"""When schedules fire. Arithmetic only: the time is always passed in."""
