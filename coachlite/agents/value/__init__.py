"""Agents that choose actions by their estimated values."""
