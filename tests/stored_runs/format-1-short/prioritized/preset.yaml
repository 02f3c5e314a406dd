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
  type: C51
  learning_rate: 0.0005
  discount: 0.99
  max_gradient_norm: 10.0
  batch_transform: null
  batch_size: 64
  train_every: 64
  updates_per_train: 16
  n_step: 1
  updates_per_target_copy: 128
  atoms: 51
  v_min: -100.0
  v_max: 100.0
network:
  torso: dense
  hidden: [16]
  activation: relu
  layer_norm: false
  dueling: false
  noisy: false
exploration:
  type: EGreedy
  distillation: null
  epsilon:
    from: 1.0
    to: 0.05
    steps: 10000
    shape: linear
memory:
  type: Prioritized
  capacity: 1000000
  priority_exponent: 0.6
  importance_exponent:
    from: 0.4
    to: 1.0
    steps: null
    shape: linear
schedule:
  total_steps: 100000
  heatup_steps: 1000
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
