"""What stands between a simulator and the agent."""
