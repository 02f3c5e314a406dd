env: {level: CartPole-v1}
agent: {type: C51}
network:
  hidden: [16]
memory: {type: Prioritized}
