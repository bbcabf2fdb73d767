"""Benchmarks. Each is usable without the command line."""
