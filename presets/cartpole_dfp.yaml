# Direct future prediction of the reward balances CartPole, and stops once 20 evaluation episodes show it.
env: {type: Gym, level: CartPole-v1}
agent:
  type: DFP
  offsets: [4, 8, 16, 32, 64, 128]
network: {hidden: [64, 64]}
schedule: {total_steps: 50_000, evaluate_every: 5000, evaluation_episodes: 20, stop_at_return: 400}
expect: {min_return: 300}
