network:
  hidden: [16]
agent: {type: DQN}
env:
  level: CartPole-v1
  wrappers: ['gymnasium.wrappers:NormalizeObservation', 'gymnasium.wrappers:NormalizeReward']
