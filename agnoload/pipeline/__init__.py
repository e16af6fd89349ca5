"""Private. Runs a plan over a dataset: load, deliver, count and checkpoint."""
