# NAF swings Pendulum up.
# With raw rewards or a short heat-up, NAF often settles on pushing one way only.
env: {type: Gym, level: Pendulum-v1, normalize_reward: true}
agent:
  type: NAF
  learning_rate: {from: 3e-3, to: 3e-4}
  discount: 0.98
  batch_size: 128
  train_every: 8
  updates_per_train: 8
network: {hidden: [64, 64]}
# The return depends much on where the pendulum starts, hence the many episodes.
schedule: {total_steps: 12_000, heatup_steps: 3000, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -200}
