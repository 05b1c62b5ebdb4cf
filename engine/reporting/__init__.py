"""What a run tells its user: the console, TensorBoard and metrics.jsonl."""
