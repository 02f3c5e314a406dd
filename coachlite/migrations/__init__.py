"""All that knows how earlier releases stored their data, which is upgraded as it is read."""
