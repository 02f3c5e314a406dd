"""Environment types, their spaces, and stepping several at once."""
