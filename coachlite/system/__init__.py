"""Processes, signals, seeds and the bridge from NumPy into graphs."""
