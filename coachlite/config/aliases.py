"""Where the classes that presets name have gone, so that a preset keeps working when one moves."""

MOVED = {
    "coachlite.environments.bit_flip": "coachlite.environments.tasks",
    "coachlite.environments.chain": "coachlite.environments.tasks",
    "coachlite.environments.hiding": "coachlite.environments.wrappers.keep_entries",
    "coachlite.environments.tasks.bit_flip": "coachlite.environments.tasks",
    "coachlite.environments.tasks.chain": "coachlite.environments.tasks",
}


def current_name(reference: str) -> str:
    """Of a module, or of `module:Name`."""
    module, colon, name = reference.partition(":")
    return f"{MOVED[module]}{colon}{name}" if module in MOVED else reference
