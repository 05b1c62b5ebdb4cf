"""Hydra's config groups. Their schema is in engine/config.py."""
