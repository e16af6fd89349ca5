"""Private. Files to datasets."""
