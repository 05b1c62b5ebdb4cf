"""`mode=train`: assembles a run, and loops over its steps."""
