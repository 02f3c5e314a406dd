# Bootstrapped DQN with random priors finds the far end of a chain of 20. The best return is 10.
env:
  level: coachlite.environments.tasks:Chain
  kwargs: {length: 20}
agent:
  type: BootstrappedDQN
  learning_rate: 1e-3
  discount: 0.95
  prior_scale: 1
  train_every: 32
  updates_per_train: 16
  updates_per_target_copy: 16
network: {hidden: [64]}
exploration: {type: Bootstrapped, epsilon: 0}
schedule: {total_steps: 20_000, heatup_steps: 100, evaluate_every: 0, evaluation_episodes: 1}
expect: {min_return: 10}
