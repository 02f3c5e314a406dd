env: {level: 'stored_environments:Dose'}
schedule: {total_steps: 200000}
