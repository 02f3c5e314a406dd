env: {level: CartPole-v1}
agent: {type: PPO, rollout_steps_per_env: 64}
network:
  hidden: [16]
  recurrent: true
  recurrent_size: 8
