env: {level: 'stored_environments:Dose', normalize_observation: true, normalize_reward: true}
agent: {type: PPO, rollout_steps_per_env: 64}
network:
  hidden: [16]
