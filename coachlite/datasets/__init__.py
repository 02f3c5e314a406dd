"""Reads recorded episodes from a CSV file or a Minari dataset."""
