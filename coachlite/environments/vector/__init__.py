"""Several copies of an environment, stepped together."""
