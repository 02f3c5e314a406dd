seed: 0
imports: []
env:
  type: Gym
  level: CartPole-v1
  kwargs: {}
  evaluation_kwargs: {}
  index_kwarg: null
  resume: auto
  num_envs: 1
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
  normalize_observation: false
  normalize_reward: false
  info_keys: []
agent:
  type: PPO
  learning_rate: 0.0003
  discount: 0.99
  max_gradient_norm: 0.5
  batch_transform: null
  rollout_steps_per_env: 2048
  epochs: 10
  batch_size: 64
  entropy_weight: 0.0
  normalize_advantage: true
  initial_log_std: 0.0
  gae_lambda: 0.95
  value_weight: 0.5
  clip_range: 0.2
network:
  torso: dense
  hidden: [64, 64]
  activation: tanh
  layer_norm: false
  recurrent: false
  recurrent_size: 64
  sequence_steps: 16
exploration:
  type: Categorical
  distillation: null
schedule:
  total_steps: 100000
  heatup_steps: 0
  evaluate_every: 10000
  evaluation_episodes: 10
  evaluation_step_limit: 10000
  checkpoint_every: 10000
  keep_checkpoints: 3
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
