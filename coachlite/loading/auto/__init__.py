"""`Auto`: from an environment, and the time or steps available, to an ordinary preset."""
