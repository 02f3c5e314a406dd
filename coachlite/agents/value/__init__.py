"""Agents that act on action values."""

AGENTS = {
    "DQN": "dqn:DQNAgent",
    "DDQN": "ddqn:DDQNAgent",
    "C51": "c51:C51Agent",
    "QRDQN": "qrdqn:QRDQNAgent",
    "Rainbow": "rainbow:RainbowAgent",
    "PAL": "pal:PALAgent",
    "MMC": "mmc:MMCAgent",
    "NStepQ": "nstep_q:NStepQAgent",
    "PQN": "pqn:PQNAgent",
    "BootstrappedDQN": "bootstrapped:BootstrappedDQNAgent",
    "NEC": "nec:NECAgent",
    "DFP": "dfp:DFPAgent",
}
ALIASES = {
    "DoubleDQN": "DDQN",
    "CategoricalDQN": "C51",
    "QuantileRegressionDQN": "QRDQN",
    "MixedMonteCarlo": "MMC",
}
