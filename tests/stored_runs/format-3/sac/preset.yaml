seed: 0
imports: []
normalization: relative
env:
  type: Gym
  level: Pendulum-v1
  kwargs: {}
  evaluation_kwargs: {}
  index_kwarg: null
  resume: auto
  action_mask: auto
  indirect_masks: true
  action_selects: null
  max_items: 64
  check_spaces: true
  strict: true
  shared_state: null
  num_envs: 1
  batched: false
  num_workers: 0
  max_restarts: 0
  step_timeout: null
  frame_skip: 1
  max_episode_steps: null
  episode_steps: null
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
  type: SAC
  learning_rate: 0.003
  discount: 0.99
  max_gradient_norm: null
  adam_epsilon: 1.0e-08
  weight_decay: 0.0
  batch_transform: null
  batch_size: 32
  train_every: 16
  updates_per_train: 8
  n_step: 1
  target_update_rate: 0.005
  critic_learning_rate: null
  updates_per_policy_update: 1
  initial_temperature: 0.01
  learn_temperature: true
  target_entropy_per_dimension: -1.0
  policy_value: min
network:
  torso: dense
  item_hidden: [32, 32]
  hidden: [16]
  activation: relu
  layer_norm: false
  torso_layer_norm: false
  critic_hidden: null
  critic_layer_norm: false
  critic_dropout: 0.0
  squash_mean: true
exploration:
  type: Gaussian
  distillation: null
  correlation: 0.0
memory:
  type: Uniform
  capacity: 300
schedule:
  total_steps: 3200
  heatup_steps: 200
  critic_warmup_steps: 0
  evaluate_every: 1000
  evaluation_episodes: 1
  evaluation_seeds: fixed
  evaluation_epsilon: 0.0
  evaluation_envs: null
  evaluation_share: null
  evaluation_step_limit: null
  verdict: true
  checkpoint_every: 0
  keep_checkpoints: 1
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
  disclose: []
expect:
  min_return: null
  opponent: null
callbacks: []
