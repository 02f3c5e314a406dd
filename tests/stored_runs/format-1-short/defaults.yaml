env: {level: CartPole-v1}
agent: {type: PPO}
