"""Whether a policy was evaluated on the very episodes that it trained on."""

import dataclasses
import inspect
from collections.abc import Sequence

from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import read_document, to_yaml
from coachlite.environments.factory import ENV_TYPES
from coachlite.environments.levels import is_bundled
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import SHORTEST_REPEAT, Episode, Evaluation

GREEDY_EPISODES = 3  # that show whether the environment has only one
_KEYS_THAT_CHOOSE_DATA = ("level", "kwargs", "wrappers")


def with_in_sample(evaluation: Evaluation, parameters: TuningParameters) -> Evaluation:
    """The evaluation, with `in_sample` set. `parameters` are those that it was played with."""
    in_sample = (
        _repeats(evaluation)
        and evaluation.step > 0
        and not (evaluation.scenarios or evaluation.opponent or parameters.dataset)
        and not is_bundled(parameters.env)  # a simulator that replays no data
        and _is_training_environment(parameters)
    )
    return dataclasses.replace(evaluation, in_sample=in_sample)


def may_differ_by_draws_alone(
    episodes: Sequence[Episode], parameters: TuningParameters, *, deterministic: bool
) -> bool:
    """Whether the policy's random actions could hide that the environment has only one episode."""
    return bool(
        (not deterministic or parameters.schedule.evaluation_epsilon)
        and len({episode.start_checksum for episode in episodes}) == 1
        and len({episode.checksum for episode in episodes}) > 1
        and all(episode.episode_length >= SHORTEST_REPEAT and not episode.cut for episode in episodes)
        and not (parameters.teams or is_bundled(parameters.env))
    )


def only_episode(episodes: Sequence[Episode]) -> Episode | None:
    """The one that all the greedy episodes repeat, if they do."""
    is_one = len(episodes) == GREEDY_EPISODES and len({episode.checksum for episode in episodes}) == 1
    return episodes[0] if is_one else None


def _repeats(evaluation: Evaluation) -> bool:
    """Whether the environment seems to replay one series, or only a few."""
    if evaluation.cut_episodes or 2 * evaluation.replayed_episodes < max(evaluation.episodes, 1):
        return False
    return evaluation.distinct_episodes == 1 or (evaluation.mean_length or 0) >= SHORTEST_REPEAT


def _is_training_environment(parameters: TuningParameters) -> bool:
    env = parameters.env
    own = {key: value for key, value in env.evaluation_kwargs.items() if key != "render_mode"}
    if any(repr(value) != repr(env.kwargs.get(key)) for key, value in own.items()):
        return False
    if env.index_kwarg or _may_read_phase(env.type):  # either tells a copy that it evaluates
        return False
    preset = RunFolder(parameters.run_dir).preset if parameters.run_dir else None
    if not (parameters.evaluate and preset and preset.is_file()):
        return True
    # `evaluate --set env.kwargs...` may have named other data.
    trained, played = read_document(preset).value("env") or {}, parameters.to_preset()["env"]
    return all(
        to_yaml({key: trained.get(key)}) == to_yaml({key: played.get(key)}) for key in _KEYS_THAT_CHOOSE_DATA
    )


def _may_read_phase(env_type: str) -> bool:
    """Whether the user's own `EnvironmentWrapper` could choose its data by `self.phase`."""
    classes = ENV_TYPES.find(env_type)[1].__mro__
    own = [
        each for each in classes if each.__module__.partition(".")[0] not in ("coachlite", "abc", "builtins")
    ]
    try:
        return any(".phase" in inspect.getsource(each) for each in own)
    except (OSError, TypeError):  # a notebook's class has no source
        return True
