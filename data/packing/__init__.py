"""Writes any data set as WebDataset shards."""
