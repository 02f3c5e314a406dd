"""The compiled learner, Adam, and the batches that updates are given."""
