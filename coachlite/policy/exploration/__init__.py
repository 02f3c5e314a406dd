"""From a policy's output to an action, in NumPy."""
