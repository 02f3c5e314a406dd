"""What agents learn from, in NumPy."""
