"""The mixed Monte Carlo update of Bellemare et al. (2016), "Unifying count-based exploration and intrinsic
motivation", as used by Ostrovski et al. (2017), "Count-based exploration with neural density models".
"""

import numpy as np
import tensorflow as tf

from coachlite.agents.value.ddqn import DDQNAgent
from coachlite.agents.value.specs import MMCSpec
from coachlite.learning.batch import Batch
from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay, rest_of_episode


class MMCAgent(MMCSpec, DDQNAgent):
    """Mixed Monte Carlo: Double DQN with the episode's actual return mixed into its target."""

    def extra_columns(self, memory: UniformReplay, rows: np.ndarray) -> Columns:
        return {f"episode_{name}": column for name, column in rest_of_episode(memory, rows).items()}

    def target(self, batch: Batch) -> tf.Tensor:
        # Treat the rest of the episode as one long transition. Its target bootstraps from the last stored
        # observation, unless the episode terminated there.
        rest = Batch(
            {name.removeprefix("episode_"): batch[name] for name in batch if name.startswith("episode_")}
        )
        weight = self.settings.monte_carlo_weight
        return (1 - weight) * super().target(batch) + weight * super().target(rest)
