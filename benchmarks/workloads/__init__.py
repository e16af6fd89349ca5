"""Data to load, and the batches that every contender must make of it."""
