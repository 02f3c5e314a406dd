"""Which parts of SimbaV2, XQC and FlashSAC help on a CPU. SAC trains with each for equal CPU seconds.

Usage: python -m benchmarks.scores.ablation LEVEL [VARIANT ...] [--seconds 150] [--seeds 100,101]
Each variant changes the preset `walker2d_sac`. The seconds are this process's own and begin after compiling.
The learning rate falls over them, so runs do not repeat bit for bit.
"""

import argparse
import tempfile
import time
from typing import Literal
from unittest import mock

from coachlite.system.process import load_tensorflow, prepare_for_libraries

prepare_for_libraries(verbose=True)
load_tensorflow(for_convolutions=False)

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import coachlite  # noqa: E402
from coachlite.agents.continuous.crossq import BatchRenorm  # noqa: E402
from coachlite.agents.continuous.family import regression  # noqa: E402
from coachlite.agents.continuous.sac import SACAgent  # noqa: E402
from coachlite.agents.continuous.specs import SACSettings  # noqa: E402
from coachlite.config.settings import rate_at  # noqa: E402
from coachlite.networks.dense import Dense, SideBySide, of_critic, stack  # noqa: E402
from coachlite.networks.network import Network  # noqa: E402
from coachlite.objectives.temporal_difference import td_target  # noqa: E402

LAYER_NORM = {"agent.norm": "layer"}
VARIANTS = {
    "plain": {},
    "one_step": {"agent.n_step": 1},
    "layer_norm": LAYER_NORM,
    "layer_norm_categorical": LAYER_NORM | {"agent.categorical": True},
    "layer_norm_unit_weights": LAYER_NORM | {"agent.unit_weights": True},
    "layer_norm_one_critic": LAYER_NORM | {"agent.critics": 1},
    "batch_norm": {"agent.norm": "batch"},
    "all": {"agent.norm": "batch", "agent.categorical": True, "agent.unit_weights": True},
}
RUN = {
    "compute.threads": 1,
    "schedule.total_steps": 10_000_000,
    "schedule.evaluate_every": 0,
    "schedule.evaluation_episodes": 5,
    "schedule.checkpoint_every": 0,
}
SUPPORT = np.linspace(-5, 5, 51, dtype=np.float32)
TARGET_SPREAD = 0.75 * (SUPPORT[1] - SUPPORT[0])  # of HL-Gauss (Farebrother et al., 2024)
NEVER = 10**9


class AblatedSettings(SACSettings):
    norm: Literal["none", "layer", "batch"] = "none"
    categorical: bool = False
    unit_weights: bool = False
    critics: int = 2


@coachlite.register_agent("Ablated")
class AblatedAgent(SACAgent):
    Settings = AblatedSettings

    def critic(self, name, inputs):
        layers = []
        for depth, width in enumerate(of_critic(self.network_settings).hidden, 1):
            layers.append(Dense(width, name=f"hidden_{depth}"))
            if self.settings.norm == "layer":
                layers.append(keras.layers.LayerNormalization(epsilon=1e-5, name=f"norm_{depth}"))
            if self.settings.norm == "batch":
                layers.append(BatchRenorm(warmup_batches=NEVER, name=f"norm_{depth}"))
            layers.append(keras.layers.Activation("relu"))
        outputs = len(SUPPORT) if self.settings.categorical else 1
        return stack(name, (inputs,), [*layers, Dense(outputs, name="output")])

    def build_critics(self, inputs):
        members = (self.critic(f"critic_{n}", inputs) for n in range(self.settings.critics))
        self.critics = Network(SideBySide(*members))
        self.target_critics = self.critics.target()

    def lowest_value(self, outputs):
        if self.settings.categorical:
            outputs = [tf.reduce_sum(tf.nn.softmax(each) * SUPPORT, -1, keepdims=True) for each in outputs]
        return tf.reduce_min(tf.concat(outputs, -1), -1)

    def policy_value(self, observation, action):
        return self.lowest_value(self.critics(tf.concat([observation, action], -1)))

    def update_critics(self, batch, now, next_action, next_bonus):
        pairs = tf.concat([batch.observation, batch.action], -1)
        next_pairs, rows = tf.concat([batch.next_observation, next_action], -1), batch.reward.shape[0]
        if self.settings.norm == "batch":  # as in XQC, both networks take the statistics of both halves
            pairs = next_pairs = tf.concat([pairs, next_pairs], 0)
        next_value = self.lowest_value(self.target_critics(next_pairs, training=True))[-rows:] + next_bonus
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)

        def loss():
            outputs = [each[:rows] for each in self.critics(pairs, training=True)]
            if not self.settings.categorical:
                return regression(tf.concat(outputs, -1), target, batch)
            distance = SUPPORT - tf.clip_by_value(target, SUPPORT[0], SUPPORT[-1])[:, None]
            labels = tf.nn.softmax(-0.5 * tf.square(distance / TARGET_SPREAD))
            value = -tf.add_n([tf.reduce_sum(labels * tf.nn.log_softmax(each)) for each in outputs]) / rows
            return value, {"critic_loss": value}

        signals = self.critic_optimizer.minimize(loss, now.critic_rate())
        if self.settings.unit_weights:
            arrays = [
                tf.math.l2_normalize(array, 0) if "hidden" in name and name.endswith("kernel") else array
                for name, array in zip(self.critics.shapes, self.critics.tensors(), strict=True)
            ]
            self.critics.flat.assign(tf.concat([tf.reshape(array, [-1]) for array in arrays], 0))
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals


class Budget:
    """A callback that ends the run on time. It is also the clock of the learning rate's schedule."""

    def __init__(self, seconds):
        self.seconds, self.calls, self.started, self.run = seconds, 0, 0.0, None

    def on_episode_end(self, run, episode):
        self.run = run

    def rate_at(self, rate, step, total_steps):
        self.calls += 1
        if self.calls <= 2:  # the first update compiles
            self.started = time.process_time()
        spent = time.process_time() - self.started
        if spent > self.seconds and self.run:
            self.run.stop()
        return rate_at(rate, spent, self.seconds)


def train(level, variant, seed, seconds):
    budget = Budget(seconds)
    overrides = RUN | VARIANTS[variant] | {"env.level": level, "seed": seed, "callbacks": [budget]}
    preset = coachlite.load_preset("walker2d_sac").to_preset()
    preset["agent"]["type"] = "Ablated"  # as an override, it would drop the section's other keys
    preset["env"]["kwargs"] = {}
    with tempfile.TemporaryDirectory() as run_dir:
        parameters = coachlite.load_preset(preset, overrides=overrides, run_dir=run_dir)
        with mock.patch("coachlite.learning.updater.rate_at", budget.rate_at):
            summary = coachlite.create_agent(coachlite.create_environment(parameters), parameters).improve()
    return f"{summary.last_evaluation.mean_return:,.0f} ({summary.steps:,})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("level")
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--seeds", default="100,101")
    arguments = parser.parse_args()
    if unknown := set(arguments.variants) - set(VARIANTS):
        parser.error(f"no variant {', '.join(unknown)}; they are {', '.join(VARIANTS)}")
    print("| Variant | Each seed's return (steps) |\n|---|---|")
    for variant in arguments.variants or VARIANTS:
        seeds = map(int, arguments.seeds.split(","))
        found = [train(arguments.level, variant, seed, arguments.seconds) for seed in seeds]
        print(f"| `{variant}` | {'; '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
