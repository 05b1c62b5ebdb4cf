"""Trained weights from wherever they are kept, with all that is known about them."""

from .description import Description, Preprocessing
from .sources import Weights, open_weights

__all__ = ["Description", "Preprocessing", "Weights", "open_weights"]
