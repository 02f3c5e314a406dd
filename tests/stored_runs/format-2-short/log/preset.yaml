seed: 0
imports: []
normalization: relative
env:
  type: Gym
  level: stored_environments:Boiler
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
  normalize_observation: false
  sparse_observation: false
  normalize_reward: false
  info_keys: []
  kpis: {}
dataset:
  path: /home/user/project/runs/log.csv
  policy: null
  held_out: 0.1
  actions: null
  action_low: null
  action_high: null
  columns:
    episode: null
    step: null
    time: null
    observation: null
    action: null
    reward: null
    terminated: null
    truncated: null
    action_probability: null
    action_mask: null
    measurements: null
  decimal: null
  ending: null
  reused_ids: null
  check_order: true
  literal: false
agent:
  type: BC
  learning_rate: 0.001
  discount: 0.99
  max_gradient_norm: null
  adam_epsilon: 1.0e-08
  weight_decay: 0.0
  batch_transform: null
  batch_size: 256
  normalize_observation: true
network:
  torso: dense
  item_hidden: [32, 32]
  hidden: [16]
  activation: relu
  layer_norm: false
  torso_layer_norm: false
schedule:
  total_steps: 10000
  heatup_steps: 0
  critic_warmup_steps: 0
  evaluate_every: 1000
  evaluation_episodes: 10
  evaluation_seeds: fixed
  evaluation_epsilon: 0.0
  evaluation_envs: null
  evaluation_share: 0.2
  evaluation_step_limit: 10000
  checkpoint_every: 1000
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
