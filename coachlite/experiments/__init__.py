"""Whole runs: training, evaluating, benchmarks and trained policies."""
