network:
  hidden: [16]
agent: {type: PPO, rollout_steps_per_env: 32}
env: {level: 'coachlite.environments.tasks:BatchedInventory', num_envs: 4}
