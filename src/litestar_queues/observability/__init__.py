"""Seeing what the queue is doing: health, log fields, metrics and traces."""
