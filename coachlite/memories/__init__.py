"""Replay buffers and rollouts, in NumPy."""
