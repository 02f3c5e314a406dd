# PPO lands LunarLander. Needs the box2d extra.
env: {type: Gym, level: LunarLander-v3, num_envs: 16, normalize_observation: true, normalize_reward: true}
agent:
  type: PPO
  learning_rate: {from: 1.5e-3, to: 0}
  discount: 0.999
  gae_lambda: 0.97
  entropy_weight: 0.005
  rollout_steps_per_env: 128
  batch_size: 256
  epochs: 8
schedule: {total_steps: 400_000, evaluate_every: 0, evaluation_episodes: 50}
expect: {min_return: 218}
