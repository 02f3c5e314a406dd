network:
  hidden: [16]
agent: {type: PPO, rollout_steps_per_env: 32}
env: {type: PettingZoo, level: 'stored_games:Stones', num_envs: 2}
self_play: {}
