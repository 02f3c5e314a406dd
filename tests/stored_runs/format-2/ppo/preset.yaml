seed: 0
imports: []
normalization: relative
env:
  type: Gym
  level: CartPole-v1
  kwargs: {}
  evaluation_kwargs: {}
  index_kwarg: null
  resume: auto
  action_mask: auto
  check_spaces: true
  num_envs: 2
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
  type: PPO
  learning_rate: 0.003
  discount: 0.99
  max_gradient_norm: 0.5
  batch_transform: null
  rollout_steps_per_env: 64
  epochs: 10
  batch_size: 64
  entropy_weight: 0.01
  normalize_advantage: true
  initial_log_std: 0.0
  gae_lambda: 0.95
  value_weight: 0.5
  bound_weight: 0.0
  clip_range: 0.2
network:
  torso: dense
  hidden: [16]
  activation: relu
  layer_norm: false
  recurrent: false
  recurrent_size: 64
  sequence_steps: 16
exploration:
  type: Categorical
  distillation: null
schedule:
  total_steps: 3200
  heatup_steps: 0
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
