# Neural episodic control balances CartPole, and stops once 20 evaluation episodes show it.
env: {type: Gym, level: CartPole-v1}
agent: {type: NEC}
exploration:
  type: EGreedy
  epsilon: {from: 1, to: 0.05, steps: 4000}
schedule: {total_steps: 40_000, evaluate_every: 5000, evaluation_episodes: 20, stop_at_return: 400}
expect: {min_return: 300}
