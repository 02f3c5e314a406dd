"""Multi-agent environments, each presented to the trainer as a single environment."""
