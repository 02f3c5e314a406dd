"""`Auto`, which writes an ordinary preset to suit an environment and a budget of time or steps."""
