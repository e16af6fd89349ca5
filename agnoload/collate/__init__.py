"""Private. Padding, stacking and token transforms."""
