network:
  hidden: [16]
env: {level: 'stored_environments:Boiler'}
dataset: {path: log.csv}
agent: {type: BC}
