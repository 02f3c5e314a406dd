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
  check_spaces: true
  num_envs: 1
  batched: false
  num_workers: 0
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
  normalize_reward: true
  info_keys: []
agent:
  type: SAC
  learning_rate: 0.003
  discount: 0.99
  max_gradient_norm: null
  batch_transform: null
  batch_size: 32
  train_every: 16
  updates_per_train: 8
  n_step: 1
  target_update_rate: 0.005
  updates_per_policy_update: 1
  initial_temperature: 0.01
  target_entropy_per_dimension: -1.0
  policy_value: min
network:
  torso: dense
  hidden: [16]
  activation: relu
  layer_norm: false
  critic_layer_norm: false
  critic_dropout: 0.0
exploration:
  type: Gaussian
  distillation: null
memory:
  type: Uniform
  capacity: 300
schedule:
  total_steps: 3200
  heatup_steps: 200
  evaluate_every: 1000
  evaluation_episodes: 1
  evaluation_envs: null
  evaluation_share: null
  evaluation_step_limit: 10000
  checkpoint_every: 0
  keep_checkpoints: 1
  log_every: 1000
  stop_at_return: null
  max_seconds: null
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
expect:
  min_return: null
callbacks: []
