"""Finding out whether copies of an environment disturb each other, and how many can be open at once."""
