"""Environment types, their spaces, and stepping several environments at once."""
