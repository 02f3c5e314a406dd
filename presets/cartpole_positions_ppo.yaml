# Recurrent PPO on CartPole with the velocities hidden, which only a policy with memory can balance.
env:
  level: CartPole-v1
  wrappers: [{type: "coachlite.environments.wrappers.keep_entries:KeepEntries", kwargs: {indices: [0, 2]}}]
  num_envs: 8
  normalize_observation: true
  normalize_reward: true
agent:
  type: PPO
  learning_rate: {from: 2e-3, to: 0}
  discount: 0.98
  gae_lambda: 0.8
  rollout_steps_per_env: 32
  batch_size: 256
  epochs: 15
network: {hidden: [32], activation: relu, recurrent: true}
schedule: {total_steps: 100_000, evaluate_every: 0}
expect: {min_return: 400}
