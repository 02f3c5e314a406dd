# Three agents share a PPO policy to cover three landmarks. Needs the pettingzoo extra.
env: {type: PettingZoo, level: mpe/simple_spread-v4, num_envs: 64}
agent:
  type: PPO
  learning_rate: {from: 2e-3, to: 0}
  discount: 0.85
  gae_lambda: 0.8
  entropy_weight: 0.04
  rollout_steps_per_env: 25
  batch_size: 600
  epochs: 8
network: {hidden: [128, 128]}
schedule: {total_steps: 400_000, evaluate_every: 0, evaluation_episodes: 200}
expect: {min_return: -13}
