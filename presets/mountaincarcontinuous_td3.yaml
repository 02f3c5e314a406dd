# TD3 drives MountainCarContinuous up the hill.
env: {type: Gym, level: MountainCarContinuous-v0, normalize_observation: true}
agent:
  type: TD3
  learning_rate: 1e-3
  batch_size: 128
  train_every: 32
  updates_per_train: 16
  target_update_rate: 0.02
  n_step: 5
network: {hidden: [64, 64]}
# Only a push that persists rocks the car as far as the flag. Without one, the agent learns to stand still.
exploration: {type: OUProcess, std: {from: 0.4, to: 0.1}, reversion: 0.05}
schedule: {total_steps: 20_000, heatup_steps: 0, evaluate_every: 0, evaluation_episodes: 20}
expect: {min_return: 86}
