"""TEMPORARY, until the importers are free."""

from coachlite.environments.spaces.description import encodings_of
from coachlite.environments.spaces.reader import warn_of_choices_beyond_the_set
from coachlite.environments.spaces.sets import key_of

__all__ = ["encodings_of", "key_of", "warn_of_choices_beyond_the_set"]
