"""A run's folder: saving, loading and resuming."""
