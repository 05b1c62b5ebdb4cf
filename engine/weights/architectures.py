"""Which architecture a file of weights is of, and whether halfstep can build it and run it."""

import difflib
import importlib.util
from collections.abc import Collection, Iterable
from typing import Any

import torch

from halfstep.data.indexing.names import some_of
from halfstep.engine.config import OWN_MODEL, ModelConfig
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.description import Description
from halfstep.models import timm_models
from halfstep.models.resnet import is_ours
from halfstep.models.timm_models import is_timm, plain_name
from halfstep.models.weights import StateDict, architecture_of, mismatches

DEFAULT_ARCHITECTURE = "resnet50"


def buildable(name: str, subject: str) -> str:
    """The architecture of that name: ours if we have it, and otherwise timm's. Errors begin with `subject`."""
    if is_ours(name):
        return name
    if not importlib.util.find_spec("timm"):
        raise UserError(f"{subject} is not one of halfstep's own models. For timm's, install it: pip install timm")
    import timm

    name, _, tag = plain_name(name).partition(".")
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), 3)
        advice = f"Did you mean {' or '.join(close)}?" if close else "timm.list_models() has the names."
        raise UserError(f"{subject} is no model of halfstep's, or of timm {timm.__version__}. {advice}")
    if tag:
        raise UserError(f"{subject} names weights too. Give {name} alone, and them as hf:timm/{name}.{printable(tag)}.")
    return timm_models.PREFIX + name


def architecture_in(model: ModelConfig) -> str:
    """The one that a config names."""
    if model.name == "timm":
        return buildable(model.architecture, f"model.arch={printable(str(model.arch))}")
    return model.architecture


def chosen_architecture(model: ModelConfig, given: Collection[str]) -> str | None:
    """None if the user has left it to the weights."""
    return architecture_in(model) if model.is_chosen(given) else None


def stated_architecture(name: str, stated: Description, wanted: str | None, option: str) -> str | None:
    """What the user and the file `name` agree on. None if neither says, so that only the shapes can tell."""
    if not stated.architecture:
        return wanted
    if stated.architecture.startswith(OWN_MODEL):
        if wanted:
            return wanted
        raise UserError(
            f"{name} holds your own {stated.architecture.removeprefix(OWN_MODEL)}. Load its `model` entry into that, "
            f"in Python. If it is one of timm's, name it with {_choosing('timm/NAME', option)}."
        )
    theirs = buildable(stated.architecture, f"{name} is a {printable(stated.architecture)}, which")
    # Among timm's models shapes alone do not tell: resnetaa50, for one, has exactly ResNet-50's.
    if wanted and plain_name(wanted) != plain_name(theirs) and (is_timm(wanted) or is_timm(theirs)):
        raise UserError(f"{name} is a {plain_name(theirs)}, and no {plain_name(wanted)}. Leave out {option.strip()}.")
    return wanted or theirs


def fitting_architecture(name: str, state: StateDict, known: str | None, stated: Description, option: str) -> str:
    """`known` if there is one, or else the one of ours that has these shapes. It raises unless the weights fit it."""
    chosen = known or architecture_of(state) or DEFAULT_ARCHITECTURE
    size = stated.preprocessing.size if stated.preprocessing else None
    if faults := mismatches(state, chosen, size):
        listed = "; ".join(f"{kind}: {printable(some_of(keys, 3))}" for kind, keys in faults.items())
        if fits := architecture_of(state, small_stems=True):
            advice = f"They are {fits}'s: use {_choosing(fits, option, instead_of=chosen)}."
        else:
            advice = f"They fit none of halfstep's models. For one of timm's, use {_choosing('timm/NAME', option)}."
        raise UserError(f"the weights in {name} do not fit {chosen}. Keys {listed}.\n{advice}")
    own_pool = getattr(timm_models.skeleton(chosen), "global_pool", None) if is_timm(chosen) else "avg"
    own_pool = getattr(own_pool, "pool_type", own_pool)  # it is a name or a layer
    if stated.global_pool and isinstance(own_pool, str) and stated.global_pool != own_pool:
        raise UserError(f"the config of {name} changes the network's global_pool, which halfstep cannot.")
    return chosen


def _choosing(architecture: str, option: str, instead_of: str = "") -> str:
    """The words that choose it on a command line that has `option`."""
    if option != "model=":
        return f"{option}{architecture}"
    before = ModelConfig.settings_for(instead_of)
    changes = {key: value for key, value in ModelConfig.settings_for(architecture).items() if value != before[key]}
    words = [f"{key}={value}" for key, value in changes.items() if key != "model.name" and value]
    return " ".join([f"model={ModelConfig.settings_for(architecture)['model.name']}", *words])


@torch.no_grad()
def check_sizes(model: Any, name: str, sizes: Iterable[int]) -> None:
    """For one of timm's models. Some have weights for each place in the image, and others a least size."""
    built_for = model.pretrained_cfg["input_size"][-1]
    for size in sorted(set(sizes)):
        if model.pretrained_cfg.get("fixed_input_size") and size != built_for:
            raise UserError(f"{name} takes images of one size, here {built_for} px, and would be given {size} px.")
        try:
            model.eval()(torch.zeros(1, 3, size, size))
        except (AssertionError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(f"{name} cannot take images of {size} px: {cause}.") from error
