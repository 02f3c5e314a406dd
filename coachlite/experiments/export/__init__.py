"""Exports a trained policy as a file that runs without coachlite."""
