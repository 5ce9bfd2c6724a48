"""Benchmarks of Sendoff and other queues: `python -m benchmarks --help`."""
