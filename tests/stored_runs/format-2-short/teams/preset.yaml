seed: 0
imports: []
normalization: relative
env:
  type: PettingZoo
  level: stored_games:Market
  kwargs: {}
  evaluation_kwargs: {}
  index_kwarg: null
  resume: auto
  action_mask: auto
  action_selects: null
  max_items: 64
  check_spaces: true
  num_envs: 1
  batched: false
  num_workers: 0
  max_restarts: 0
  step_timeout: null
  frame_skip: 1
  max_episode_steps: null
  wrappers: []
  filters:
    crop: null
    grey: false
    resize: null
    frame_stack: 1
    reward_scale: 1.0
    reward_clip: null
    terminal_on_life_loss: false
  human_control: false
  normalize_observation: true
  sparse_observation: false
  normalize_reward: true
  info_keys: []
  kpis: {}
agent:
  type: PPO
  learning_rate:
    from: 0.001
    to: 0.0
    steps: null
    shape: linear
  discount: 0.99
  max_gradient_norm: 0.5
  adam_epsilon: 1.0e-05
  weight_decay: 0.0
  batch_transform: null
  critic_learning_rate: null
  rollout_steps_per_env: 32
  epochs: 10
  batch_size: 128
  entropy_weight: 0.0
  normalize_advantage: true
  initial_log_std: -0.7
  gae_lambda: 0.95
  advantage_spread_floor: 0.01
  value_weight: 0.5
  bound_weight: 0.1
  central_critic: false
  clip_range: 0.2
  target_kl: null
network:
  torso: dense
  item_hidden: [32, 32]
  hidden: [16]
  activation: relu
  layer_norm: false
  torso_layer_norm: false
  critic_hidden: null
  recurrent: false
  recurrent_size: 64
  sequence_steps: 16
exploration:
  type: Gaussian
  distillation: null
  correlation: 0.0
schedule:
  total_steps: 200000
  heatup_steps: 0
  critic_warmup_steps: 0
  evaluate_every: 20000
  evaluation_episodes: 10
  evaluation_seeds: fixed
  evaluation_epsilon: 0.0
  evaluation_envs: null
  evaluation_share: 0.2
  evaluation_step_limit: 10000
  checkpoint_every: 20000
  keep_checkpoints: 3
  log_every: 1000
  stop_at_return: null
  max_seconds: null
  budget_seconds: null
  stop_at_step: null
compute:
  compile: xla
  device: auto
  precision: float32
  threads: 1
visualization:
  render: false
  record_video_every: 0
  video_path: videos
  tensorboard: false
  mlflow: null
  wandb: null
expect:
  min_return: null
  opponent: null
callbacks: []
teams:
  seller:
    agents: [seller]
  buyer:
    agents: [buyer]
    agent:
      entropy_weight: 0.01
      initial_log_std: 0.0
      bound_weight: 0.0
    exploration:
      type: Categorical
      distillation: null
