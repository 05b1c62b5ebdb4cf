"""Trained weights from wherever they are kept, with all that is known about them."""

from halfstep.engine.weights.description import Description, Preprocessing
from halfstep.engine.weights.sources import Weights, open_weights

__all__ = ["Description", "Preprocessing", "Weights", "open_weights"]
