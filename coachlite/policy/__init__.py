"""From an observation to an action, in NumPy alone."""
