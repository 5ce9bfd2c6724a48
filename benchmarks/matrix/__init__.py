"""Sendoff alone, for each entry point and workload: `python -m benchmarks.matrix`."""
