# PPO balances MuJoCo's InvertedPendulum. Needs the mujoco extra.
env: {type: Gym, level: InvertedPendulum-v5, num_envs: 8, normalize_observation: true, normalize_reward: true}
agent:
  type: PPO
  learning_rate: {from: 1e-3, to: 0}
  rollout_steps_per_env: 64
  batch_size: 128
  epochs: 10
  initial_log_std: -1
schedule: {total_steps: 40_000, evaluate_every: 0, evaluation_episodes: 10}
expect: {min_return: 950}
