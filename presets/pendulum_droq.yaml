# DroQ swings Pendulum up in few steps: SAC with dropout and layer norm in its critics, and many updates a step.
env: {type: Gym, level: Pendulum-v1}
agent:
  type: SAC
  learning_rate: 2e-3
  discount: 0.98
  batch_size: 64
  # Five updates of the critics and one of the actor for each step. Hiraoka et al. (2022) make twenty and one.
  train_every: 4
  updates_per_train: 20
  updates_per_policy_update: 5
  policy_value: mean
  target_update_rate: 0.02
  initial_temperature: 0.2
network: {hidden: [64, 64], critic_dropout: 0.01, critic_layer_norm: true}
# The return depends much on where the pendulum starts, hence the many episodes.
schedule: {total_steps: 3_000, heatup_steps: 500, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -200}
