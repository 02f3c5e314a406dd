"""The keys of Stable-Baselines3 (SB3), SB3-Contrib and RL Zoo, and their equivalents in a preset."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from coachlite.config.document import KeyPath, Problem, dotted

_OVER_ALL_COPIES = "which counts steps over all copies"
_EPSILON = "a schedule such as {from: 1, to: 0.05, steps: 10_000}"
_IN_PLACE_OF_GSDE = "which makes noise persist as gSDE does, but not depend on the state"
_NOISE = "exploration.type", "AdditiveNoise for normal noise, or OUProcess"

# Maps each SB3 name to a list of (coachlite key, note). If there are several pairs, the right one depends on
# the agent.
EQUIVALENTS: dict[str, list[tuple[str, str]]] = {
    # The run.
    "algo": [("agent.type", "")],
    "env_id": [("env.level", "")],
    "env_kwargs": [("env.kwargs", "")],
    "eval_env_kwargs": [("env.evaluation_kwargs", "")],
    "env_wrapper": [("env.wrappers", "a list of module:Class")],
    "wrapper_class": [("env.wrappers", "a list of module:Class")],
    "gym_packages": [("imports", "")],
    "n_envs": [("env.num_envs", "")],
    "vec_env": [("env.num_workers", "the number of processes, or 0 for DummyVecEnv")],
    "vec_env_cls": [("env.num_workers", "the number of processes, or 0 for DummyVecEnv")],
    "frame_stack": [("env.filters.frame_stack", "")],
    "n_stack": [("env.filters.frame_stack", "")],
    "normalize": [("env.normalize_observation", "with env.normalize_reward; both are on by default")],
    "normalize_kwargs": [("env.normalize_observation", "with env.normalize_reward; both are on by default")],
    "norm_obs": [("env.normalize_observation", "")],
    "norm_reward": [("env.normalize_reward", "")],
    "clip_reward": [("env.filters.reward_clip", "which clips the raw reward, before it is normalised")],
    "monitor_kwargs": [("env.info_keys", "the list of info_keywords")],
    "info_keywords": [("env.info_keys", "")],
    "n_timesteps": [("schedule.total_steps", "")],
    "total_timesteps": [("schedule.total_steps", "")],
    "eval_freq": [("schedule.evaluate_every", f"{_OVER_ALL_COPIES}: multiply a callback's by env.num_envs")],
    "n_eval_episodes": [("schedule.evaluation_episodes", "")],
    "eval_episodes": [("schedule.evaluation_episodes", "")],
    "save_freq": [
        ("schedule.checkpoint_every", f"{_OVER_ALL_COPIES}: multiply a callback's by env.num_envs")
    ],
    "log_interval": [("schedule.log_every", "which counts steps, not rollouts or episodes")],
    "reward_threshold": [("schedule.stop_at_return", "")],
    "tensorboard_log": [("visualization.tensorboard", "true or false; the files go in the run folder")],
    "callback": [("callbacks", "a list of module:Class")],
    "device": [("compute.device", "auto, cpu or gpu")],
    "num_threads": [("compute.threads", "")],
    # Every algorithm.
    "learning_rate": [("agent.learning_rate", "")],
    "qf_learning_rate": [("agent.critic_learning_rate", "")],
    "optimizer_kwargs": [("agent.adam_epsilon", "for eps, beside agent.weight_decay")],
    "eps": [("agent.adam_epsilon", "")],
    "weight_decay": [("agent.weight_decay", "which is AdamW's, and spares biases")],
    "batch_size": [("agent.batch_size", "")],
    "gamma": [("agent.discount", "")],
    "max_grad_norm": [("agent.max_gradient_norm", "")],
    "n_steps": [
        ("agent.rollout_steps_per_env", "the length of a rollout, as in PPO"),
        ("agent.n_step", "the length of n-step returns in replay"),
    ],
    "ent_coef": [
        ("agent.entropy_weight", "a fixed bonus, as in PPO"),
        ("agent.initial_temperature", "0.1 for auto_0.1; a plain number needs agent.learn_temperature false"),
    ],
    # On-policy.
    "n_epochs": [("agent.epochs", "")],
    "gae_lambda": [("agent.gae_lambda", "")],
    "clip_range": [("agent.clip_range", "")],
    "normalize_advantage": [("agent.normalize_advantage", "")],
    "target_kl": [("agent.target_kl", "")],
    "vf_coef": [("agent.value_weight", "")],
    "use_sde": [("exploration.correlation", f"{_IN_PLACE_OF_GSDE}: try 0.9")],
    "sde_sample_freq": [("exploration.correlation", f"{_IN_PLACE_OF_GSDE}: 1 - 1/n lasts about n steps")],
    "log_std_init": [("agent.initial_log_std", "where [-1, 1] spans the action's bounds")],
    # Off-policy.
    "buffer_size": [("memory.capacity", "")],
    "learning_starts": [("schedule.heatup_steps", "")],
    "train_freq": [
        ("agent.train_every", f"{_OVER_ALL_COPIES}, and never episodes: multiply by env.num_envs")
    ],
    "gradient_steps": [("agent.updates_per_train", "where -1 becomes the value of agent.train_every")],
    "tau": [
        ("agent.target_update_rate", ""),
        ("agent.updates_per_target_copy", "since DQN's target is always copied whole, as with a tau of 1"),
    ],
    "target_update_interval": [
        (
            "agent.updates_per_target_copy",
            "which counts DQN's updates, not steps: multiply by agent.updates_per_train / agent.train_every",
        ),
        (
            "agent.target_update_rate",
            "as SAC's targets follow at every update: divide tau by the interval",
        ),
    ],
    "exploration_fraction": [
        ("exploration.epsilon", f"{_EPSILON}, whose steps are the fraction times schedule.total_steps")
    ],
    "exploration_initial_eps": [("exploration.epsilon", f"as the 'from' of {_EPSILON}")],
    "exploration_final_eps": [("exploration.epsilon", f"as the 'to' of {_EPSILON}")],
    "target_entropy": [("agent.target_entropy_per_dimension", "so divide by the action's size: auto is -1")],
    "policy_delay": [("agent.updates_per_policy_update", "")],
    "target_policy_noise": [("agent.target_noise_std", "")],
    "target_noise_clip": [("agent.target_noise_limit", "")],
    "action_noise": [_NOISE],
    "noise_type": [_NOISE],
    "noise_std": [
        (
            "exploration.std",
            "which OUProcess applies with no dt: there, divide by 10 and set exploration.reversion to 0.0015",
        )
    ],
    "top_quantiles_to_drop_per_net": [("agent.dropped_quantiles_per_critic", "")],
    "n_quantiles": [("agent.quantiles", "")],
    "n_critics": [("agent.critics", "for TQC")],
    "replay_buffer_class": [("memory.type", "Hindsight for HerReplayBuffer")],
    "replay_buffer_kwargs": [("memory", "a section with keys of its own")],
    "n_sampled_goal": [("memory.relabel_probability", "which is n / (n + 1) for n goals: 4 is 0.8")],
    "goal_selection_strategy": [("memory.strategy", "future or final")],
    # The policy.
    "policy": [("network.torso", "which by default follows the observation; an LSTM is network.recurrent")],
    "policy_kwargs": [("network", "a section with keys of its own")],
    "net_arch": [("network.hidden", "a list of widths, with network.critic_hidden if the critic's differ")],
    "pi": [("network.hidden", "")],
    "vf": [("network.critic_hidden", "")],
    "qf": [("network.critic_hidden", "")],
    "activation_fn": [("network.activation", "by name, such as relu or tanh")],
    "features_extractor_class": [("network.torso", "a CNN's name, or module:name for a Keras layer")],
    "lstm_hidden_size": [("network.recurrent_size", "with network.recurrent set to true")],
}

_ADAM = "the optimiser is always Adam"
# Maps each SB3 name that coachlite lacks to an explanation for the user.
WITHOUT_EQUIVALENT = {
    "use_sde_at_warmup": "heat-up's actions are always uniform",
    "use_rms_prop": _ADAM,
    "rms_prop_eps": _ADAM,
    "optimizer_class": _ADAM,
    "clip_range_vf": "values are never clipped",
    "ortho_init": "each agent has its own initial weights",
    "share_features_extractor": "PPO's actor and critic share their torso, and SAC's do not",
    "normalize_images": "images of bytes are always scaled to [0, 1]",
    "n_lstm_layers": "network.recurrent gives one layer",
    "enable_critic_lstm": "the actor and the critic share the LSTM",
    "shared_lstm": "the actor and the critic share the LSTM",
    "clip_obs": "standardised observations are always clipped to 10",
    "vec_env_wrapper": "env.wrappers go around each copy",
    "optimize_memory_usage": "replay always stores each frame of an image once",
    "handle_timeout_termination": "values always run on past a time limit",
    "stats_window_size": "every episode is logged",
    "verbose": "the commands take --quiet and --verbose",
    "progress_bar": "a terminal always shows one, unless the command has --quiet",
}


def sb3_hint(path: KeyPath, valid: Sequence[str] = ()) -> str | None:
    """Returns what to write instead, if the key at `path` is SB3's. `valid` lists the section's keys."""
    name = str(path[-1])
    if name in WITHOUT_EQUIVALENT:
        return f"Stable-Baselines3's {name} has no equivalent: {WITHOUT_EQUIVALENT[name]}."
    if name not in EQUIVALENTS:
        return None
    ours, section = EQUIVALENTS[name], dotted(path[:-1])
    here = [(key, note) for key, note in ours if key.rpartition(".")[0] == section]
    fitting = [(key, note) for key, note in here if key.rpartition(".")[2] in valid]
    choices = ", or ".join(f"{key} ({note})" if note else key for key, note in fitting or ours)
    is_lacking = valid and here == ours and not fitting
    lack = f", but not with this {section}.type. The keys here are {', '.join(valid)}" if is_lacking else ""
    return f"Stable-Baselines3's {name} is {choices}{lack}."


def sb3_keys_within(path: KeyPath, value: Any) -> Iterator[Problem]:
    """Yields advice for each SB3 key inside the value of an unknown key, such as `policy_kwargs`.

    The value may be a mapping, or a string such as `dict(net_arch=[64])`.
    """
    if isinstance(value, str):
        value = dict.fromkeys(re.findall(r"\w+(?=['\"]?\s*[=:])", value))
    for key, inner in value.items() if isinstance(value, dict) else ():
        if hint := sb3_hint((*path, key)):
            yield Problem((*path, key), hint)
            yield from sb3_keys_within((*path, key), inner)
