"""`mode=eval`: scores trained weights on a validation split, and shows where they go wrong."""

from halfstep.engine.evaluation.run import evaluate

__all__ = ["evaluate"]
