"""Finds a ResNet by its keys, wherever a checkpoint keeps it, and the classifier that goes with it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from halfstep.data.indexing.names import some_of
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.models.imagenet import SYNSETS
from halfstep.models.weights import COUNTERS, EMA_KEYS, PLAIN_KEYS, WRAPPERS, StateDict, find_state_dict

Key = tuple[str, ...]  # the parts of a dotted name, from the top of the file

_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|Ema(?![a-z])|EMA")
_SIDE_BRANCH = re.compile(r"proj|proto|embed|aux|loss|criterion", re.IGNORECASE)  # a head that gives no classes
_NECK = re.compile(r"neck|pool", re.IGNORECASE)  # if it has parameters, it is not our average pool


def _from_torchvision(key: str) -> str | None:
    return key if re.match(r"(conv1|bn1|relu|act1|maxpool|layer\d+)\.", key) else None


def _from_sequential(key: str) -> str | None:
    """For `nn.Sequential(*resnet.children())`."""
    children = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4")
    return f"{children[int(key[0])]}{key[1:]}" if re.match(r"[0-7]\.", key) else None


def _from_transformers(key: str) -> str | None:
    if not key.startswith(("embedder.", "encoder.")):
        return None
    key = key.replace(".convolution.", ".conv.").replace(".normalization.", ".bn.")
    key = re.sub(r"^embedder\.embedder\.(conv|bn)", r"\g<1>1", key)
    key = re.sub(r"^encoder\.stages\.(\d+)\.layers", lambda stage: f"layer{int(stage[1]) + 1}", key)
    key = re.sub(r"\.layer\.(\d+)\.(conv|bn)", lambda layer: f".{layer[2]}{int(layer[1]) + 1}", key)
    return key.replace(".shortcut.conv", ".downsample.0").replace(".shortcut.bn", ".downsample.1")


# A ResNet is known by its first block's first convolution. Each function renames a trunk's keys to torchvision's,
# and gives None for any other key.
_NAMINGS: dict[str, Callable[[str], str | None]] = {
    "layer1.0.conv1.weight": _from_torchvision,
    "4.0.conv1.weight": _from_sequential,
    "encoder.stages.0.layers.0.layer.0.convolution.weight": _from_transformers,
}


@dataclass(frozen=True)
class Network:
    state: StateDict  # under torchvision's names, without counters
    remark: str = ""  # what was taken and what was left, unless the network is all that the file holds
    is_transformers: bool = False


@dataclass(frozen=True)
class _Trunk:
    root: Key
    place: Key  # the keys that lead to its state dict
    rename: Callable[[str], str | None]


def find_network(content: Any, name: str, *, ema: bool, prefix: str | None, option: str) -> Network:
    """`name` is the file's, and `option` is the flag that sets `prefix`. Both are for messages."""
    tensors, trunks = {}, []
    for place, key, tensor in _walk(content):
        tensors[key] = tensor
        for first, rename in _NAMINGS.items():
            if f".{_dotted(key)}".endswith(f".{first}"):
                trunks.append(_Trunk(key[: -len(_parts(first))], place, rename))
    # Other networks number their blocks too.
    trunks = [each for each in trunks if each.rename is not _from_sequential or (*each.root, "0", "weight") in tensors]
    if not trunks:
        if state := find_state_dict(content):
            return Network(state)  # so that the caller names the keys that do not fit
        raise UserError(f"{name} holds no state dict with a ResNet's keys, such as layer1.0.conv1.weight.")
    trunk = _choose(trunks, name, ema and not _has_swapped_ema(content), prefix, option)

    depth = len(trunk.root)
    inside = {key: trunk.rename(_dotted(key[depth:])) for key in tensors if key[:depth] == trunk.root}
    taken = {key: ours for key, ours in inside.items() if ours}
    state = {ours: tensors[key] for key, ours in taken.items()}
    beside = {key: tensor for key, tensor in tensors.items() if key not in taken and _goes_with(trunk, key, trunks)}
    roots = [trunk.root]
    if layer := _classifier(beside, trunk.root, state):
        for part in ("weight", "bias"):
            taken[*layer, part], state[f"fc.{part}"] = f"fc.{part}", tensors[*layer, part]
        if layer != (*trunk.root, "fc"):
            roots.append(layer)
    left, remark = _summary([key for key in tensors if key not in taken], list(taken)), ""
    is_transformers = trunk.rename is _from_transformers
    if left or (len(roots) > 1 and not is_transformers):
        took = " and ".join(f"{_dotted(root)}.*" if root else "the ResNet" for root in roots)
        remark = printable(f"took {took}; left {left or 'no keys'}")
    return Network(state, remark, is_transformers)


def find_timm_network(content: Any, name: str, *, ema: bool, prefix: str | None, option: str) -> Network:
    """As `find_network`. No key marks one of timm's models, so it must be in one of the usual entries."""
    if prefix:
        raise UserError(f"{option.rstrip('= ')} finds only halfstep's own ResNets. Save that network by itself.")
    state = find_state_dict(content, ema=ema)
    if not state:
        entries = ", ".join(EMA_KEYS if ema else PLAIN_KEYS)
        raise UserError(f"{name} has no {'moving average' if ema else 'state dict'} under any of {entries}.")
    return Network(state)


def _parts(name: str) -> Key:
    return tuple(part for part in name.split(".") if part and part not in WRAPPERS)


def _dotted(key: Key) -> str:
    return ".".join(key)


def _shared(one: Key, other: Key) -> int:
    return max(length for length in range(len(one) + 1) if one[:length] == other[:length])


def _walk(content: Any, place: Key = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Key, Key, Tensor]]:
    """Each tensor in nested dicts and lists, with the place of the one that holds it, and its whole key."""
    if not isinstance(content, Mapping | list | tuple) or id(content) in above:
        return
    for name, value in content.items() if isinstance(content, Mapping) else enumerate(content):
        if not isinstance(value, Tensor):
            yield from _walk(value, (*place, str(name)), (*above, id(content)))
        elif (key := _parts(_dotted((*place, str(name))))) and key[-1] not in COUNTERS:
            yield place, key, value


def _has_swapped_ema(content: Any) -> bool:
    """mmengine and Lightning's WeightAveraging put the average in `state_dict`, and the plain weights elsewhere."""
    return isinstance(content, Mapping) and (
        "averaging_state" in content
        or (isinstance(other := content.get("ema_state_dict"), Mapping) and "steps" in other)
    )


def _is_ema(key: Key) -> bool:
    return bool(_EMA.search(_dotted(key)))


def _choose(trunks: list[_Trunk], name: str, ema: bool, prefix: str | None, option: str) -> _Trunk:
    def listed(some: list[_Trunk]) -> list[str]:
        return [printable(_dotted(trunk.root)) or "." for trunk in some]

    found = trunks
    if prefix:
        wanted = _parts(prefix)
        found = [each for each in trunks if each.root == wanted]
        found = found or [each for each in trunks if f".{_dotted(wanted)}." in f".{_dotted(each.root)}."]
        if not found:
            raise UserError(
                f"{name} has no ResNet under {printable(prefix)}. Leave out {option.rstrip('= ')}, "
                f"or give one of: {', '.join(listed(trunks))}"
            )
    if ema and not (found := [each for each in found if _is_ema(each.root)]):
        raise UserError(f"{name} has no EMA weights. Leave out model.use_ema=true or --ema to use the plain ones.")
    # The usual entry of a checkpoint comes before other entries. Within one state dict, no network comes first.
    order = EMA_KEYS + PLAIN_KEYS if ema else PLAIN_KEYS
    if usual := [each.place for each in found if set(each.place) <= set(order)]:
        first = min(usual, key=lambda place: (*map(order.index, place), len(order)))
        found = [each for each in found if each.place == first]
    found = [each for each in found if _is_ema(each.root) == ema] or found
    if len(found) > 1:
        raise UserError(
            f"{name} holds {len(found)} ResNets: {', '.join(listed(found))}.\n"
            f"Choose one, such as with {option}{listed(found)[0]}"
        )
    return found[0]


def _goes_with(trunk: _Trunk, key: Key, trunks: list[_Trunk]) -> bool:
    """Whether a tensor is closer to this trunk than to any other, as `teacher.head` is to `teacher.backbone`."""
    if set(trunk.place) <= {*PLAIN_KEYS, *EMA_KEYS} and key[: len(trunk.place)] != trunk.place:
        return False  # an entry such as `state_dict` is a whole model

    def closeness(each: _Trunk) -> tuple[bool, int, int]:
        return _is_ema(key) == _is_ema(each.root), _shared(key, each.root), -len(each.root)

    return all(closeness(trunk) > closeness(other) for other in trunks if other is not trunk)


def _classifier(beside: dict[Key, Tensor], root: Key, trunk: StateDict) -> Key | None:
    """The one layer that takes the trunk's features, if it is linear and no other layer takes its outputs.

    Keys do not show how layers are joined, so where a neck, an MLP or a second head may be in play, there is none.
    """
    last_norms = [key for key in trunk if re.fullmatch(r"layer\d\.0\.bn\d\.weight", key)]
    width = trunk[max(last_norms)].numel() if last_norms else 0
    names = {key: _dotted(key[_shared(key, root) :]) for key in beside}
    weights = {key: beside[key] for key in beside if key[-1] == "weight" and beside[key].ndim}
    rivals = list(beside)
    if (own := weights.get((*root, "fc", "weight"))) is not None:
        weights = {key: weight for key, weight in weights.items() if not _SIDE_BRANCH.search(names[key])}
        if len(own) != len(SYNSETS):  # only ImageNet's is often kept unused, beside the real head
            rivals = [key for key in beside if key[: len(root)] == root]
    readers = [key for key in rivals if key in weights and weights[key].shape[weights[key].ndim > 1] == width]
    if len(readers) != 1 or any(_NECK.search(names[key]) for key in rivals):
        return None
    layer, weight = readers[0][:-1], weights.pop(readers[0])
    is_hidden = any(other.ndim == 2 and other.shape[1] == len(weight) for other in weights.values())
    is_linear = weight.ndim == 2 and (*layer, "bias") in beside
    return layer if is_linear and not is_hidden and not _SIDE_BRANCH.search(names[readers[0]]) else None


def _summary(left: list[Key], taken: list[Key]) -> str:
    """Keys are grouped under the first part that no taken key has, as in `optimizer.*`."""
    above_taken = {key[:length] for key in taken for length in range(len(key))}
    groups: dict[Key, list[Key]] = {}
    for key in left:
        group = next((key[:length] for length in range(len(key)) if key[:length] not in above_taken), key)
        groups.setdefault(group, []).append(key)
    shown = (
        keys[0] if len(keys) == 1 and len(keys[0]) <= len(group) + 1 else (*group, "*")
        for group, keys in groups.items()
    )
    return some_of(map(_dotted, shown), 8)
