"""The trainer: config, step, loop, ranks, checkpoints and reporting."""
