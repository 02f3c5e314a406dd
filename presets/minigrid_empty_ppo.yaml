# PPO finds the goal in MiniGrid's empty room, from any start. Needs the minigrid extra.
env: {type: Gym, level: MiniGrid-Empty-Random-5x5-v0, num_envs: 8}
agent:
  type: PPO
  learning_rate: {from: 1e-3, to: 0}
  discount: 0.9
  entropy_weight: 0.01
  rollout_steps_per_env: 64
  batch_size: 128
  epochs: 4
schedule: {total_steps: 15_000, evaluate_every: 0, evaluation_episodes: 30}
expect: {min_return: 0.9}
