# Forwards to the new module until every importer has followed.
"coachlite.environments.factory"

from coachlite.environments.factory import ENV_TYPES as ENV_TYPES
