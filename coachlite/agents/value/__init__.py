"""Agents that act on action values."""
