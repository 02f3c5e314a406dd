env: {level: 'stored_environments:Dose'}
dataset: {path: offline.csv}
agent: {type: TD3BC}
network:
  hidden: [16]
