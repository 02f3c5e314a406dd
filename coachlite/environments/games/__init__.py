"""Environments with several agents, presented as single ones."""
