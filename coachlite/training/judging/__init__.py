"""Judging a policy: against baselines, on scenarios, and with a trace of every step."""
