"""`Auto`: from an environment, and the time or steps that there are, to an ordinary preset."""
