env: {level: 'stored_environments:Spot'}
agent: {type: PPO, rollout_steps_per_env: 16}
network:
  hidden: [16]
