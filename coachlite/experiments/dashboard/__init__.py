"""The dashboard: one page, and a server from which it takes the runs as they change.

The page does its own smoothing, grouping and comparing, so that it works as a saved file too.
"""
