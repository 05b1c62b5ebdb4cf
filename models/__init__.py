"""The ResNet family, with torchvision's parameter names."""

from halfstep.models.resnet import ARCHITECTURES, ResNet, build_model

__all__ = ["ARCHITECTURES", "ResNet", "build_model"]
