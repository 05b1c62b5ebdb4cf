"""Opens `distill.teacher`, with one output for each of the data's classes and in their order."""

import hashlib

from halfstep.data.images.deep import as_range
from halfstep.data.indexing.names import canonical, some_of
from halfstep.engine.config import Config
from halfstep.engine.config.schedule import rising_sizes
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.classes import UnclearClasses, match_classes
from halfstep.engine.weights.description import Preprocessing
from halfstep.engine.weights.sources import Weights, open_weights

_EXPORT_IT = "halfstep export, with --model or --classes, writes a copy that states them"


def open_teacher(config: Config, classes: list[str]) -> Weights:
    assert config.distill.teacher
    weights = open_weights(config.distill.teacher, option="halfstep export --model ")
    weights.require_classifier()
    weights.require_statistics("halfstep export, with --mean and --std, writes a copy that states them.")
    weights.require_sizes([*rising_sizes(config.data), config.data.image_size])
    theirs, ours = input_of(weights).value_range, as_range(config.data.value_range)
    if theirs and ours and theirs != ours:  # the student's batch has been brought to 8 bits already
        raise UserError(f"the teacher was trained with data.value_range={list(theirs)}. Give the student the same.")
    return weights.with_outputs(_outputs_for(weights, classes))


def input_of(teacher: Weights) -> Preprocessing:
    return teacher.preprocessing or Preprocessing()


def teacher_digest(teacher: Weights) -> str:
    """Of all that its outputs depend on."""
    facts = (teacher.digest(), teacher.architecture, input_of(teacher).mean, input_of(teacher).std)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def describe_teacher(teacher: Weights, config: Config) -> str:
    distill = config.distill
    loss = f"weight {distill.weight:g} at temperature {distill.temperature:g}"
    return f"from the {teacher.architecture} in {teacher.origin}, with {loss}"


def _outputs_for(weights: Weights, classes: list[str]) -> list[int]:
    """A teacher may know more classes than the data has."""
    if not weights.presumed_classes:
        raise UserError(f"the teacher {weights.source} does not name its classes. {_EXPORT_IT}.")
    try:
        match = match_classes(weights, classes)
    except UnclearClasses:
        match = None
    if match:
        return match.outputs
    known = set(map(canonical, weights.presumed_classes))
    unknown = [name for name in classes if canonical(name) not in known] or classes
    raise UserError(
        f"the teacher {weights.source} has no output of its own for the classes {printable(some_of(unknown))}. "
        f"Its own are {printable(some_of(weights.class_names()))}.\n"
        "Fine-tune it on this data first, with recipe=finetune."
    )
