"""Training and evaluation modes. They change through `train()`, which a layer may override, as an adapter does."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

Modes = list[tuple[nn.Module, bool]]


def start_training(model: nn.Module) -> None:
    """If the model is in training mode already, layers that the user has put in evaluation mode stay there."""
    chosen = _modes_of(model) if model.training else []
    model.train()
    _set_modes([(layer, was_training and layer.training) for layer, was_training in chosen])


def freeze_statistics(model: nn.Module) -> None:
    """BatchNorm then normalises as in evaluation. Its scale and shift are still trained."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Puts each layer back in training or in evaluation mode, as it was."""
    modes = _modes_of(model)
    try:
        yield
    finally:
        _set_modes(modes)


def _modes_of(model: nn.Module) -> Modes:
    """Each layer comes after every parent of it, since a parent's `train()` sets its children too."""
    return [(layer, layer.training) for _, layer in model.named_modules(remove_duplicate=False)]


def _set_modes(modes: Modes) -> None:
    for layer, training in modes:
        if layer.training != training:
            layer.train(training)
