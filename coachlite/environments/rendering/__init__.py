"""Windows, videos and the keyboard."""
