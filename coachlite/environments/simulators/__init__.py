"""The environment types of the bundled simulators."""
