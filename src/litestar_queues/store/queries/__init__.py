"""Reads for people: lists, counts, charts and health."""
