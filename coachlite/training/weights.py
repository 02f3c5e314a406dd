"""Saving and loading an agent's networks, optimisers and variables."""

from typing import Any

from coachlite.environments.spaces.game import stored_spaces
from coachlite.errors import PresetError
from coachlite.networks.network import Network, OtherNetworksError, Parameters

State = dict[str, Any]


class Weights:
    """Saves and loads an agent's networks, optimisers and variables.

    It finds them by scanning the agent's attributes, so that an algorithm cannot forget to save one. Those
    named in the agent's `acts_with` go into a checkpoint's policy, and the others into its training state.
    """

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self._not_parts = set(vars(agent))

    def parts(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in vars(self.agent).items():
            if name not in self._not_parts:
                found |= _parts_in(name, value)
        return found

    def networks(self) -> dict[str, Parameters]:
        return {name: part for name, part in self.parts().items() if isinstance(part, Parameters)}

    def require_all_saved(self) -> None:
        """Raises if the agent has an unwrapped Keras model or optimiser, which checkpoints would miss."""
        models = [network.model for network in self.networks().values() if isinstance(network, Network)]
        saved = {id(variable) for model in models for variable in model.variables}
        for name, value in vars(self.agent).items():
            if any(id(variable) not in saved for variable in getattr(value, "variables", ())):
                raise PresetError(
                    f"{type(self.agent).__name__}.{name} would not be saved with the run. "
                    "Wrap Keras models in coachlite.Network, and train them with coachlite.Adam."
                )

    def _acts(self, name: str) -> bool:
        return name.partition("/")[0] in self.agent.acts_with

    def _network_settings(self) -> State:
        """Returns the settings that must match for stored weights to compute the same function."""
        # `sequence_steps` is left out because it affects only training.
        settings = self.agent.network_settings.model_dump(exclude={"sequence_steps"})
        network = {f"network.{key}": value for key, value in settings.items()}
        rules = {"normalization": self.agent.tuning_parameters.normalization} if self.agent.normalizer else {}
        return network | {"env.normalize_observation": self.agent.normalizer is not None} | rules

    def _agent_settings(self) -> State:
        return self.agent.settings.model_dump(include=set(self.agent.weights_depend_on))

    def policy_state(self) -> State:
        agent = self.agent
        return {
            "step": agent.step,
            "spaces": agent.spaces.get_state(),
            "description": agent.current_policy().description(agent.tuning_parameters.normalization),
            "settings": self._network_settings(),
            "agent_settings": self._agent_settings(),
            "normalizer": agent.normalizer and agent.normalizer.get_state(),
            "parts": {name: part.get_state() for name, part in self.parts().items() if self._acts(name)},
        }

    def training_state(self) -> State:
        return {name: part.get_state() for name, part in self.parts().items() if not self._acts(name)}

    def require_same_meaning(self, policy: State, network_keys: tuple[str, ...] = ("network.",)) -> None:
        trained = {"network.squash_mean": True} | policy["settings"]
        for key, value in self._network_settings().items():
            matters = key.startswith(network_keys) or not key.startswith("network.")
            if matters and trained.get(key, value) != value:
                raise PresetError(f"{key} is {value}, but the checkpoint was trained with {trained[key]}.")

    def load_policy(self, policy: State) -> None:
        agent = self.agent
        agent.spaces.require_same(stored_spaces(policy["spaces"]), "the checkpoint")
        self.require_same_meaning(policy)
        if (stored := policy["agent_settings"]) != self._agent_settings():
            raise OtherNetworksError(
                "The checkpoint's weights mean something else: they were trained by an agent with "
                f"{stored or 'no such settings'}, and this one has {self._agent_settings() or 'none'}."
            )
        _load({name: part for name, part in self.parts().items() if self._acts(name)}, policy["parts"])
        if agent.normalizer:
            agent.normalizer.set_state(policy["normalizer"])
        agent.step = policy["step"]

    def load_networks(self, policy: State, training: State) -> None:
        self.load_policy(policy)
        _load(self.networks(), policy["parts"] | training["parts"])

    def untrained_agent(self) -> Any:
        return type(self.agent)(self.agent.env, self.agent.tuning_parameters)

    def reinitialize(self) -> None:
        """Resets the agent to its initial weights and statistics."""
        untrained = self.untrained_agent().weights
        self.load_everything(untrained.policy_state(), {"parts": untrained.training_state()})

    def load_everything(self, policy: State, training: State) -> None:
        self.load_policy(policy)
        _load(self.parts(), policy["parts"] | training["parts"])


def _parts_in(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: part for key, item in items for path, part in _parts_in(f"{name}/{key}", item).items()}
    if hasattr(value, "get_state") and hasattr(value, "set_state"):
        return {name: value}
    if hasattr(value, "assign") and hasattr(value, "numpy"):
        return {name: _Variable(value)}
    return {}


class _Variable:
    def __init__(self, variable: Any) -> None:
        self.get_state, self.set_state = variable.numpy, variable.assign


def _load(parts: dict[str, Any], states: State) -> None:
    for name, part in parts.items():
        if name not in states:
            raise OtherNetworksError(
                f"The checkpoint is of another kind of agent: it has {', '.join(states)}, but no {name}."
            )
        part.set_state(states[name])
