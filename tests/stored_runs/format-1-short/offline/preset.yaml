seed: 0
imports: []
env:
  type: Gym
  level: stored_environments:Dose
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
dataset:
  path: /home/user/runs/offline.csv
  held_out: 0.1
  actions: null
  action_low: null
  action_high: null
  columns:
    episode: null
    step: null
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
agent:
  type: TD3BC
  learning_rate: 0.0003
  discount: 0.99
  max_gradient_norm: null
  batch_transform: null
  batch_size: 256
  normalize_observation: true
  normalize_reward: true
  target_update_rate: 0.005
  value_weight: 2.5
  updates_per_policy_update: 2
  target_noise_std: 0.2
  target_noise_limit: 0.5
network:
  torso: dense
  hidden: [16]
  activation: relu
  layer_norm: false
  critic_layer_norm: false
  critic_dropout: 0.0
schedule:
  total_steps: 30000
  heatup_steps: 0
  evaluate_every: 3000
  evaluation_episodes: 10
  evaluation_step_limit: 10000
  checkpoint_every: 3000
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
