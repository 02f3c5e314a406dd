# PPO learns tic-tac-toe by self-play, and draws against a perfect player. Needs the pettingzoo extra.
env: {type: PettingZoo, level: classic/tictactoe-v3, num_envs: 128}
agent:
  type: PPO
  learning_rate: {from: 4e-3, to: 0}
  discount: 1
  gae_lambda: 0.5
  entropy_weight: {from: 0.5, to: 0.2}  # so that it keeps meeting the lines that it would not choose
  rollout_steps_per_env: 4
  batch_size: 256
  epochs: 4
network: {hidden: [128, 128]}
self_play: {}
schedule: {total_steps: 1_000_000, evaluate_every: 200_000, evaluation_episodes: 200}
expect: {min_return: -0.01, opponent: "coachlite.environments.tasks.board_games:perfect_tic_tac_toe"}
