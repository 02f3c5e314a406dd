# PPO learns Connect Four by self-play, and beats a player that wins or blocks. Needs the pettingzoo extra.
env: {type: PettingZoo, level: classic/connect_four-v3, num_envs: 128}
agent:
  type: PPO
  learning_rate: {from: 6e-3, to: 0}
  discount: 0.9
  gae_lambda: 0.3
  entropy_weight: 0.2
  rollout_steps_per_env: 8
  batch_size: 256
  epochs: 2
network: {torso: board}
self_play: {}
schedule: {total_steps: 300_000, evaluate_every: 100_000, evaluation_episodes: 200}
expect: {min_return: 0.7, opponent: "coachlite.environments.tasks.board_games:win_or_block"}
