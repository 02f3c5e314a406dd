"""Off-policy evaluation: what a trained policy would earn, judged from recorded episodes."""
