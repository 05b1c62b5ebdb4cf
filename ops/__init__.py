"""Fused ops for training in half precision."""
