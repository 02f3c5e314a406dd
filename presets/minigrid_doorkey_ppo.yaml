# PPO fetches the key and opens the door in MiniGrid's smallest DoorKey. Needs the minigrid extra.
env: {type: Gym, level: MiniGrid-DoorKey-5x5-v0, num_envs: 8}
agent:
  type: PPO
  learning_rate: {from: 1e-3, to: 0}
  discount: 0.95
  entropy_weight: 0.01
  rollout_steps_per_env: 64
  batch_size: 128
  epochs: 4
schedule: {total_steps: 30_000, evaluate_every: 0, evaluation_episodes: 30}
