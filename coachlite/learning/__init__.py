"""The compiled update loop, the Adam optimiser, and the batches that updates learn from."""
