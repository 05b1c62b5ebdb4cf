"""Resolves the user's weights argument to weights that are checked to fit an architecture."""

import hashlib
import os
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import canonical, some_of
from halfstep.data.text import decode
from halfstep.engine.checkpoints.best import better_entry
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import Config
from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.architectures import (
    DEFAULT_ARCHITECTURE,
    check_sizes,
    chosen_architecture,
    fitting_architecture,
    stated_architecture,
)
from halfstep.engine.weights.description import OTHER_CROP, Description, Preprocessing, preprocessing_of
from halfstep.engine.weights.downloads import from_hub, from_torchvision
from halfstep.engine.weights.files import config_beside, is_checkpoint, read_file, weights_in
from halfstep.engine.weights.other_configs import classes_beside, from_transformers
from halfstep.engine.weights.search import find_network, find_timm_network
from halfstep.models import build_model, timm_models
from halfstep.models.imagenet import SYNSETS
from halfstep.models.resnet import NormLayer
from halfstep.models.timm_models import is_timm, plain_name
from halfstep.models.weights import StateDict, classifier_keys, count_classes, load_into
from halfstep.ops.reference import BatchNormAct, MaxPool

_LEAST_RMS = 1e-3
_TRAINING_STATE = ("model", "ema", "optimizer")


@dataclass(frozen=True)
class Weights:
    source: str  # for display
    path: Path
    state: StateDict  # floats in fp32, without counters, and perhaps without a classifier
    architecture: str
    classes: list[str] | None
    preprocessing: Preprocessing | None
    caveats: tuple[str, ...]
    run: Checkpoint | None  # the rest of a halfstep checkpoint
    remark: str = ""  # which keys of a larger checkpoint were taken, and which left
    is_ema: bool = False
    states_input: bool = True  # if not, any `preprocessing` is only its architecture's usual one

    @property
    def origin(self) -> str:
        """For a header."""
        return f"{self.source} ({self.remark})" if self.remark else self.source

    @property
    def num_classes(self) -> int:
        return count_classes(self.state, self.architecture)

    @property
    def presumed_classes(self) -> list[str] | None:
        """A thousand unnamed classes are taken for ImageNet's."""
        return self.classes or (list(SYNSETS) if self.num_classes == len(SYNSETS) else None)

    def class_names(self) -> list[str]:
        """Not bare numbers for unnamed outputs, since a dataset's classes may be numbers in another order."""
        return self.presumed_classes or [f"output {index}" for index in range(self.num_classes)]

    def require_classifier(self) -> None:
        if not self.num_classes:
            raise UserError(
                f"{self.origin} has no classifier: no linear layer with a bias that alone takes the network's features "
                "to classes.\nFine-tune it first, with recipe=finetune."
            )

    def require_centre_crop(self, size_option: str) -> None:
        if OTHER_CROP in self.caveats:
            raise UserError(
                f"{self.source} asks for another input than a resized centre square, which is all that halfstep can "
                f"give it.\nTo use it on such squares all the same, state their side with {size_option}PIXELS."
            )

    def require_statistics(self, advice: str) -> None:
        """Nothing in a state dict shows how its images were normalised, and the wrong way only lowers its scores."""
        if self.states_input or not is_timm(self.architecture):
            return
        if len(published := timm_models.published_statistics(self.architecture)) > 1:
            choices = "".join(f"\n  mean {list(mean)} and std {list(std)}" for mean, std in published)
            raise UserError(
                f"{self.source} does not say how its images were normalised, and timm's weights for "
                f"{plain_name(self.architecture)} differ:{choices}\n{advice}"
            )

    def require_sizes(self, sizes: Iterable[int]) -> None:
        if is_timm(self.architecture):
            check_sizes(self._timm_model(max(self.num_classes, 1)), f"{self.architecture} from {self.source}", sizes)

    def with_outputs(self, outputs: Sequence[int]) -> "Weights":
        """With only these rows of the classifier, in this order. None of them leaves a backbone."""
        classifier, names = classifier_keys(self.architecture), self.class_names()
        state = {key: value for key, value in self.state.items() if key not in classifier}
        if len(outputs):
            state |= {key: self.state[key][list(outputs)] for key in classifier}
        return replace(self, state=state, classes=[names[output] for output in outputs] or None)

    def build_model(self, norm: NormLayer = BatchNormAct, pool: type[MaxPool] = MaxPool) -> nn.Module:
        """On the CPU, ready to evaluate. `norm` and `pool` are for our own ResNets."""
        if is_timm(self.architecture):
            model = self._timm_model(self.num_classes)
        else:
            model = build_model(self.architecture, self.num_classes, norm=norm, pool=pool)
        load_into(model, self.state)
        return model.eval()

    def typical_rms(self) -> float:
        """The median over the convolutions and linear layers, to two digits, so that every machine finds the same."""
        layers = [value for key, value in self.state.items() if key.endswith("weight") and value.ndim > 1]
        rms = statistics.median(weight.square().mean().sqrt().item() for weight in layers)
        return float(f"{max(rms, _LEAST_RMS):.2g}")

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.state.items()):
            digest.update(tensor.detach().contiguous().numpy().data)
        return digest.hexdigest()

    def _timm_model(self, num_classes: int) -> nn.Module:
        size = self.preprocessing.size if self.preprocessing else None
        return timm_models.build(self.architecture, num_classes, size)


def open_weights(
    source: str,
    *,
    architecture: str | None = None,
    ema: bool | None = None,
    prefix: str | None = None,
    classes_file: str | None = None,
    option: str = "model=",
) -> Weights:
    """Without `architecture`, it is inferred from the weights. `prefix` chooses among several networks in one file.

    Without `ema`, a run's checkpoint gives whichever of its weights and their moving average scored better.
    `classes_file` names the outputs, in place of any names that the weights bring. `option` is the flag that error
    messages suggest.
    """
    with file_errors("read", source):
        path, published = _locate(source, plain_name(architecture or DEFAULT_ARCHITECTURE))
        content, description = read_file(path)
    name = printable(source if source.startswith(("hf:", "torchvision:")) else str(path))
    prefix_option = "--weights-prefix " if option.startswith("--") else "model.weights_prefix="
    if ema is None:
        ema = not prefix and is_checkpoint(content) and better_entry(content) == "ema"
    description = published or description
    known = stated_architecture(name, description, architecture, option)
    find = find_timm_network if known and is_timm(known) else find_network
    network = find(content, name, ema=ema, prefix=prefix, option=prefix_option)
    if network.is_transformers:
        description = from_transformers(config_beside(path))
    states_input = description.preprocessing is not None
    if known and is_timm(known) and not states_input:  # as timm assumes for a bare state dict
        usual, caveats = preprocessing_of(timm_models.skeleton(known).pretrained_cfg, round_down=False)
        description = replace(description, preprocessing=usual, caveats=caveats)
    architecture = fitting_architecture(name, network.state, known, description, option)
    state, outputs = _in_fp32(name, network.state, architecture), count_classes(network.state, architecture)
    if not (network.is_transformers or description.classes) and isinstance(content, dict):
        description = replace(description, classes=classes_beside(content, name, state, outputs))
    if unusable := [key for key, value in state.items() if not value.isfinite().all()]:
        raise UserError(f"{name} has an inf or a NaN in {printable(some_of(unusable, 3))}.")
    classes = description.classes if outputs else None
    if classes_file:
        classes = _classes_in(classes_file, outputs)
    elif classes and len(classes) != outputs:
        raise UserError(f"{name} names {len(classes):,} classes, and its classifier has {outputs:,}.")
    run, remark = None, network.remark
    if is_checkpoint(content) and "config" in content:
        run = {key: value for key, value in content.items() if key not in _TRAINING_STATE}
        remark = ""  # the rest is our own training state
    if ema:
        name += " (EMA)"
    preprocessing, caveats = description.preprocessing, description.caveats
    return Weights(name, path, state, architecture, classes, preprocessing, caveats, run, remark, ema, states_input)


def weights_of(config: Config, given: Collection[str]) -> Weights:
    """Opens `model.weights`. `given` has the keys that the user has set."""
    model = config.model
    assert model.weights
    architecture = chosen_architecture(model, given)
    ema = model.use_ema if model.use_ema or "model.use_ema" in given else None
    weights = open_weights(
        model.weights, architecture=architecture, ema=ema, prefix=model.weights_prefix, classes_file=model.classes
    )
    if not (config.data.mean and config.data.std):
        weights.require_statistics("State its own with 'data.mean=[R,G,B]' and 'data.std=[R,G,B]'.")
    return weights


def _in_fp32(name: str, state: StateDict, architecture: str) -> StateDict:
    """A few of timm's models store tables of indices too, which stay as they are."""
    own = timm_models.skeleton(architecture).state_dict() if is_timm(architecture) else {}
    tables = {key for key, value in own.items() if not value.is_floating_point()}
    if unusable := [key for key, value in state.items() if not value.is_floating_point() and key not in tables]:
        raise UserError(f"{name} has values that are not floating-point, in {printable(some_of(unusable, 3))}.")
    return {key: value if key in tables else value.float() for key, value in state.items()}


def _classes_in(file: str, outputs: int) -> list[str]:
    with file_errors("read", file, "It should be a text file with the class of each output, one a line."):
        content = Path(os.path.expanduser(file)).read_bytes()
    try:
        lines = decode(content, None, file).splitlines()
    except DataError:
        raise UserError(f"{printable(file)} is not UTF-8 text. Save it as that.") from None
    classes = [canonical(line.strip()) for line in lines if line.strip()]
    if len(classes) != outputs:
        raise UserError(
            f"{printable(file)} has {len(classes):,} lines, and the weights have {outputs:,} outputs. "
            "Give it one class a line, in the outputs' order, and nothing else."
        )
    return classes


def is_missing(source: str) -> bool:
    """Whether it is a path at which there is nothing."""
    return not (source.startswith(("hf:", "torchvision:")) or Path(os.path.expanduser(source)).exists())


def _locate(source: str, architecture: str) -> tuple[Path, Description | None]:
    if source.startswith("hf:"):
        return from_hub(source.removeprefix("hf:")), None
    if source.startswith("torchvision:"):
        return from_torchvision(source.removeprefix("torchvision:"), architecture)
    if is_missing(source):
        raise UserError(
            f"there is no file {printable(source)}. Weights are a file, hf:OWNER/NAME or torchvision:IMAGENET1K_V2."
        )
    path = Path(os.path.expanduser(source))
    return weights_in(path) if path.is_dir() else path, None
