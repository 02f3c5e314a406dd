# Double DQN drives MountainCar up the hill.
env: {type: Gym, level: MountainCar-v0, num_envs: 4, normalize_observation: true}
agent:
  type: DDQN
  learning_rate: {from: 3e-3, to: 0}
  n_step: 4
  batch_size: 128
  train_every: 128
  updates_per_train: 32
  updates_per_target_copy: 64
network: {hidden: [64, 64]}
exploration: {type: EGreedy, epsilon: {from: 1, to: 0.03, steps: 15_000}}
memory: {type: Uniform, capacity: 30_000}
schedule: {total_steps: 119_808, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -111}
