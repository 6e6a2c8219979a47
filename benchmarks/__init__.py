"""Benchmarks: `python -m benchmarks` against peers; `.growth`, `.fleet` and `.width` against ourselves."""
