"""The learning algorithms, their base classes, and the registry that finds them by name."""
