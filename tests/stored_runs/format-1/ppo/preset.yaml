seed: 0
imports: []
env:
  type: Gym
  level: CartPole-v1
  kwargs: {}
  evaluation_kwargs: {}
  index_kwarg: null
  resume: auto
  num_envs: 2
  num_workers: 0
  frame_skip: 1
  max_episode_steps: null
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
  entropy_weight: 0.0
  normalize_advantage: true
  initial_log_std: 0.0
  gae_lambda: 0.95
  value_weight: 0.5
  clip_range: 0.2
network:
  hidden: [16]
  activation: tanh
  layer_norm: false
exploration:
  type: Categorical
  distillation: null
schedule:
  total_steps: 3200
  heatup_steps: 0
  evaluate_every: 1000
  evaluation_episodes: 1
  evaluation_step_limit: 10000
  checkpoint_every: 0
  keep_checkpoints: 1
  log_every: 1000
  stop_at_return: null
  max_seconds: null
compute:
  compile: xla
  threads: 1
expect:
  min_return: null
callbacks: []
