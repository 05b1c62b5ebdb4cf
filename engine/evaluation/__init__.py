"""`mode=eval`: scores trained weights on a validation split, and shows where they go wrong."""

from .run import evaluate

__all__ = ["evaluate"]
