"""The dataset and the loaders of a run."""
