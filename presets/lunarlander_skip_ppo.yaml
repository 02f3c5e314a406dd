# PPO lands LunarLander in seconds, by holding each action for four frames. Needs the box2d extra.
env:
  level: LunarLander-v3
  frame_skip: 4
  num_envs: 8
  normalize_observation: true
  normalize_reward: true
agent:
  type: PPO
  learning_rate: {from: 2e-3, to: 0}
  discount: 0.99
  gae_lambda: 0.8
  entropy_weight: 0.01
  rollout_steps_per_env: 32
  batch_size: 128
  epochs: 16
schedule: {total_steps: 40_000, evaluate_every: 0, evaluation_episodes: 50}
expect: {min_return: 200}
