"""Hydra's config groups. Their schema is in engine/config/__init__.py."""
