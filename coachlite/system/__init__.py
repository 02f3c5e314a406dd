"""Processes, signals, seeds, and calling NumPy functions from TensorFlow graphs."""
