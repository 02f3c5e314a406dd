# Forwards to the new module until every importer has followed.
import importlib
import sys

sys.modules[__name__] = importlib.import_module("coachlite.agents.continuous.crossq")
