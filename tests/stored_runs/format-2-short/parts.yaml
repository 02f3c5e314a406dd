network:
  hidden: [16]
agent: {type: PPO, rollout_steps_per_env: 32}
env: {level: 'stored_environments:Machines'}
