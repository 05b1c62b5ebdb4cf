"""Writes any dataset as WebDataset shards."""
