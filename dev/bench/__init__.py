"""Benchmarks. `python -m dev.bench` compares servers; dev/README.md lists the others."""
