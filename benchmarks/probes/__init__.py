"""Measurements of agnoload that are not races. Each takes `Settings` and returns numbers."""
