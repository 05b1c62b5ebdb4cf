"""Loads trained weights and their metadata from a file, the Hugging Face hub or torchvision."""

from halfstep.engine.weights.description import Description, Preprocessing
from halfstep.engine.weights.sources import Weights, open_weights

__all__ = ["Description", "Preprocessing", "Weights", "open_weights"]
