"""Reads a Minari dataset that is stored on this machine."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.encoding import UNMASKED
from coachlite.datasets.log import Log
from coachlite.datasets.sets import declared_spaces, mask_flags, slot_values
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.nesting import at
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.wrappers import minigrid
from coachlite.errors import PresetError, UserCodeError, import_extra
from coachlite.memories.minibatches import Columns
from coachlite.system.resources import shortage, spare_memory

logger = logging.getLogger(__name__)


def minari_folder() -> Path:
    """Returns Minari's dataset folder. Minari's own function is not used, since it creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def read_minari_log(folder: Path, settings: DatasetSettings, given: Spaces | None) -> Log:
    """Reads the Minari dataset in `folder`.

    Minari sorts the keys of a Dict space. If `given` has the same keys, its order is used instead.
    """
    storage = import_extra(
        "minari.dataset.minari_storage", extra="offline", purpose="Reading a Minari dataset"
    )
    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / "metadata.json").is_file():
        raise PresetError(f"{folder} is a folder, but no Minari dataset: it has no data/metadata.json.")
    try:
        metadata = storage.MinariStorage.read_raw_metadata(data)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Without these keys, Minari would create the environment to get its spaces. That is unsafe,
            # because it imports whatever module the dataset names.
            raise PresetError("its metadata.json does not give observation_space and action_space")
        source = storage.MinariStorage.read(data)
        space, wanted = source.observation_space, given.observations if given else None
        if is_minigrid := _is_minigrid(space):
            space = _without_mission(space, wanted)
        observations, actions = declared_spaces(space, source.action_space, metadata, wanted)
        if wanted and _by_path(wanted.parts) == _by_path(observations.parts):
            observations = wanted
        if given and _leaves_by_path(given.actions) == _leaves_by_path(actions):
            actions = given.actions
        _require_room(source.total_steps, observations)
        episodes, missions = [], set[str]()
        reads_parts = settings.strict and actions.discrete and (given is None or given.masked)
        for episode in source.get_episodes(range(source.total_episodes)):
            episodes.append(_rows(episode, observations, actions))
            if reads_parts and (masks := _masks(episode, actions, settings.check_masks)) is not None:
                episodes[-1]["action_mask"] = masks
            missions.update(episode["observations"]["mission"] if is_minigrid else ())
    except Exception as error:  # a damaged file can raise anything from the libraries that read it
        reason = error if isinstance(error, ValueError | ImportError) else repr(error)
        raise PresetError(f"The Minari dataset {folder} cannot be read: {reason}") from None
    if not episodes:
        raise PresetError(f"The Minari dataset {folder} has no episodes.")
    if len(missions) > 1:
        logger.warning(
            "%s has %d different missions. They are text, so the agent sees none.", folder, len(missions)
        )

    has_masks = ["action_mask" in episode for episode in episodes]
    if reads_parts and settings.check_masks and any(has_masks) and not all(has_masks):
        raise PresetError(
            f"{folder} has no action masks in episode {has_masks.index(False)}, though it has in others. "
            f"Record them in every episode. {UNMASKED}"
        )

    lengths = np.array([len(episode["reward"]) for episode in episodes])
    firsts = np.cumsum(lengths) - lengths
    names = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    try:
        fields = {name: np.concatenate([episode.pop(name) for episode in episodes]) for name in names}
    except ValueError as error:
        raise PresetError(f"The episodes of the Minari dataset {folder} differ in shape: {error}") from None
    starts = np.zeros(lengths.sum(), bool)
    starts[firsts] = True

    def place(row: int, field: str, component: int) -> str:
        episode = np.searchsorted(firsts, row, "right") - 1
        index = f"[{component}]" if fields[field][row].size > 1 else ""
        return f"{folder}, episode {episode}, step {row - firsts[episode]}, {field}{index}"

    return Log(str(folder), fields, starts, ~np.roll(starts, -1), place, observations, actions)


def _require_room(steps: int, observations: Observations) -> None:
    """Raises unless memory can hold each observation three times: raw, encoded, and as a next observation."""
    values = observations.value_count + observations.shape[0] - observations.ordinary_size
    needed = 3 * steps * values * observations.dtype().itemsize
    if needed > (spare := spare_memory()):
        raise PresetError(f"its {steps:,} steps need {shortage(needed, spare)}")


def _is_minigrid(space: Any) -> bool:
    """Returns whether this is MiniGrid's observation space, whose mission Minari stores as `Text`."""
    return (
        isinstance(space, spaces.Dict)
        and isinstance(space.get("mission"), spaces.Text)
        and "image" in space.spaces
    )


def _without_mission(space: spaces.Dict, wanted: Observations | None) -> spaces.Dict:
    """Returns MiniGrid's space as agents see it: without the mission, and with `image` as a grid of codes.

    `wanted` describes the environment's observations, and says whether `image` holds codes or pixels. If
    `wanted` is None, the image's shape decides.
    """
    kept: dict[str, Any] = {key: part for key, part in space.items() if key != "mission"}
    shape = kept["image"].shape
    if wanted is None and shape == minigrid.VIEW:
        kept["image"] = minigrid.grid_of_codes(shape, minigrid.CHOICES)
    for part in wanted.parts if wanted else ():
        if part["path"] == ["image"] and part["kind"] == "choices":
            kept["image"] = minigrid.grid_of_codes(shape, part["sizes"][: shape[-1]])
    return spaces.Dict(kept)


def _by_path(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {str(part["path"]): part | {"items": _by_path(part.get("items", []))} for part in parts}


def _leaves_by_path(actions: Actions) -> dict[str, Any]:
    """Describes each part of the action by its path, without dtypes, which Minari does not always keep."""
    return {str(path): leaf.description | {"dtype": None} for path, leaf in actions.leaves}


def _masks(episode: dict[str, Any], actions: Actions, is_checked: bool) -> np.ndarray | None:
    """Returns an episode's action masks as a boolean array, if they are stored in a nested form.

    Returns None if there are no masks, or if they are a plain array, which `_rows` reads.
    """
    masks, rows = (episode.get("infos") or {}).get("action_mask"), len(episode["rewards"]) + 1
    if masks is None or (isinstance(masks, np.ndarray) and len(masks) == rows):
        return None
    try:
        return mask_flags(_with_tuples(masks), actions, rows)
    except (UserCodeError, ValueError) as error:
        if not is_checked:
            return None
        raise PresetError(
            f"in episode {episode['id']}, infos['action_mask'] is no mask for each of the {rows} "
            f"observations, the reset's first: {str(error).replace('copies', 'observations')}. {UNMASKED}"
        ) from None


def _with_tuples(info: Any) -> Any:
    """Restores the tuples in `infos`, which Minari stores as dicts keyed `_index_0`, `_index_1` and so on."""
    if not isinstance(info, dict):
        return info
    if "_index_0" in info:
        return tuple(_with_tuples(info[f"_index_{index}"]) for index in range(len(info)))
    return {key: _with_tuples(value) for key, value in info.items()}


def _rows(episode: dict[str, Any], observations: Observations, actions: Actions) -> Columns:
    """Returns an episode's fields, with a row for each step and one more for the final observation."""
    steps, infos = len(episode["rewards"]), episode.get("infos") or {}

    def table(name: str, values: Any, rows: int, dtype: Any = np.float32) -> np.ndarray:
        if len(values) != rows:
            raise PresetError(f"episode {episode['id']} has {steps} rewards, but {len(values)} {name}")
        flat = np.asarray(values, dtype).reshape(rows, -1)
        return np.pad(flat, ((0, steps + 1 - rows), (0, 0))) if rows == steps else flat

    parts = [
        table(
            "observations",
            at(episode["observations"], part["path"]),
            steps + 1,
            np.uint8 if part["kind"] == "image" else np.float32,
        )
        for part in observations.ordinary
    ]
    parts += [
        table("observations", each, steps + 1) for each in slot_values(observations, episode["observations"])
    ]
    if np.any(episode["terminations"][:-1]):
        raise PresetError(
            f"episode {episode['id']} goes on after it ends at step {np.argmax(episode['terminations'])}"
        )
    rows = {
        "observation": np.concatenate(parts, 1),
        "action": np.hstack(
            [table("actions", at(episode["actions"], path), steps) for path, _ in actions.leaves]
        ),
        "reward": table("rewards", episode["rewards"], steps)[:, 0],
        "terminated": table("terminations", episode["terminations"], steps, bool)[:, 0],
    }
    for name, dtype in (("action_mask", bool), ("measurements", np.float32)):
        if isinstance(values := infos.get(name), np.ndarray) and len(values) == steps + 1:
            rows[name] = table(name, values, steps + 1, dtype)
    # Some tools also store the info from `reset` as a first entry, so take only the last `steps` entries.
    if "action_probability" in infos and not np.isnan(chances := infos["action_probability"][-steps:]).all():
        # Use float64, because a density over many dimensions can exceed the range of float32.
        rows["action_probability"] = table("action probabilities", chances, steps, np.float64)[:, 0]
    return rows
