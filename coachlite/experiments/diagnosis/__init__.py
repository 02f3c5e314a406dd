"""Explains why a run is not learning, from the files in the run's folder."""
