"""Agents that learn a policy from fresh rollouts."""
