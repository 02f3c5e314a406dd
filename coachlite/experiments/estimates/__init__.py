"""Off-policy evaluation: estimates a trained policy's return from recorded episodes."""
