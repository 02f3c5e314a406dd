"""Keyboard layouts for games, in the key codes that pygame uses."""

from collections.abc import Iterable, Mapping

SPACE = ord(" ")
ARROWS = {"RIGHT": 0x4000004F, "LEFT": 0x40000050, "DOWN": 0x40000051, "UP": 0x40000052}
LETTERS = {"RIGHT": ord("d"), "LEFT": ord("a"), "DOWN": ord("s"), "UP": ord("w")}


def key_map(
    buttons_of_actions: Iterable[list[str]], *layouts: Mapping[str, int]
) -> dict[tuple[int, ...], int]:
    """Each action under the keys of its buttons, in every layout that has them all."""
    return {
        tuple(sorted(layout[button] for button in buttons)): action
        for action, buttons in enumerate(buttons_of_actions)
        for layout in layouts
        if all(button in layout for button in buttons)
    }
