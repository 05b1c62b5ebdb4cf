"""Every setting, declared once. A config is read-only: settling one gives a new one."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from omegaconf import II, MISSING

from halfstep.engine.config.fields import (
    BELOW_ONE,
    EPOCHS,
    FRACTION,
    POSITIVE,
    Affects,
    Rule,
    at_least,
    between,
    one_of,
    options_of,
    pair,
    setting,
)
from halfstep.engine.runtime.text import printable

MIN_IMAGE_SIZE = 24  # up to 16 px the last stage starts from one pixel, where oneDNN's bf16 gradient is uninitialised
MAX_EPOCHS, MAX_PIXELS = 10**6, 2**13
OWN_MODEL = "custom "  # and its class: the name of a model that was given to engine.train
MAX_NAME_BYTES = 200  # of run.name, which is a folder's

_SCHEDULE, _COMPUTING, _NOTHING = Affects.SCHEDULE, Affects.COMPUTING, Affects.NOTHING
_FORM = one_of(*options_of("ops"))
_CROP_SIZE = between(MIN_IMAGE_SIZE, MAX_PIXELS)
_TWO_EPOCHS = pair(0, MAX_EPOCHS, f"two epochs up to {MAX_EPOCHS:,}, such as [23,27]")


def _is_free_folder_name(name: str) -> bool:
    is_taken = re.search(r"/|^\.|^(checkpoints|eval|config.yaml|metrics.jsonl|result.json)$", name)
    return printable(name) == name and len(name.encode()) <= MAX_NAME_BYTES and not is_taken


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting(MISSING, "What `model=` chose", one_of(*options_of("model")))
    arch: str | None = setting(None, "With `model=timm`, [its name there](models.md#timm), such as `resnet50d`")
    stem: str = setting(
        "standard",
        "The first layers: `standard`, or `small`, which is 3×3 with no stride or pool, for images of about 32 px",
        one_of("standard", "small"),
    )
    zero_init_residual: bool = setting(False, "Start each block as the identity")
    init: str = setting(
        "torchvision",
        "The initial weights. `torchvision` scales convolutions by fan-out. Or `fan_in`; "
        "`mlperf`, which also gives the classifier a deviation of 0.01; "
        "`mosaic`, which has fan-in everywhere, BatchNorm's γ uniform in 0 to 1, and a classifier bias of "
        "−ln(classes). Of timm's models, only the ResNets follow this key and `model.zero_init_residual`",
        one_of("torchvision", "fan_in", "mlperf", "mosaic"),
    )
    drop_path: float = setting(
        0.0,
        "Stochastic depth: the chance that an image skips the last block's branch. It rises linearly to that from 0",
        BELOW_ONE,
    )
    weights: str | None = setting(None, "[Weights](models.md#sources) to start from or evaluate")
    weights_prefix: str | None = setting(
        None, "Which network to take from a file of several, such as `teacher.backbone`"
    )
    use_ema: bool = setting(
        False,
        "Take the weights' moving average, or the plain ones. Unset, the [better](models.md#the-moving-average)",
    )
    classes: str | None = setting(None, "A text file that [names the weights' outputs](models.md#classes), one a line")
    freeze_backbone: bool = setting(False, "Train only the classifier. BatchNorm's statistics are frozen too")
    freeze_statistics: bool = setting(False, "With `model.weights`, BatchNorm keeps their statistics, and uses them")
    fit_classifier: bool = setting(
        False, "With `model.weights`, [fit a new classifier](models.md#fine-tuning) to their features before step 1"
    )
    weight_rms: float | None = setting(
        None, "The typical size of a weight, for `recipe.weight_rms`. Unset, that of `model.weights`", POSITIVE
    )

    @property
    def has_frozen_statistics(self) -> bool:
        return self.freeze_backbone or (self.freeze_statistics and bool(self.weights))

    @property
    def architecture(self) -> str:
        """The network's one name, as weights state it: such as `resnet18`, `resnet18_small_stem` or `timm/vgg11`."""
        if self.name == "timm":
            return f"timm/{self.arch}"
        has_other_stem = self.stem == "small" and self.name != "resnet20"  # whose own stem is small
        return f"{self.name}_small_stem" if has_other_stem else self.name

    @staticmethod
    def settings_for(architecture: str) -> dict[str, Any]:
        """The inverse of `architecture`."""
        if architecture.startswith("timm/"):
            return {"model.name": "timm", "model.arch": architecture.removeprefix("timm/"), "model.stem": "standard"}
        name = architecture.removesuffix("_small_stem")
        return {"model.name": name, "model.arch": None, "model.stem": "standard" if name == architecture else "small"}

    @staticmethod
    def is_chosen(given: Collection[str]) -> bool:
        """Whether these keys choose an architecture. If not, `model.weights` does."""
        return any(key in given for key in ("model", "model.name", "model.arch", "model.stem", "experiment"))


@dataclass(frozen=True)
class OpsConfig:
    loss: str = setting(MISSING, "The form of the loss: `fused`, `reference` or `apex`", _FORM, _COMPUTING)
    accuracy: str = setting(
        MISSING, "The form of the top-k counts. Where apex has no such op, the reference runs", _FORM, _COMPUTING
    )
    optimizer: str = setting(MISSING, "The form of the optimizer", _FORM, _COMPUTING)
    norm: str = setting(MISSING, "The form of BatchNorm and the max pool", _FORM, _COMPUTING)
    input: str = setting(MISSING, "The form of normalising and mixing the images", _FORM, _COMPUTING)
    conv: str = setting(
        "reference",  # what a stored config without the key ran, as for any op that is added
        "[Fold BatchNorm into convolutions](ops.md#convolutions): `auto`, `fused` or `reference`",
        one_of("auto", "fused", "reference"),
        _COMPUTING,
    )


@dataclass(frozen=True)
class PrecisionConfig:
    name: str = setting(MISSING, "What `precision=` chose", one_of(*options_of("precision")))
    loss_scaling: bool = setting(MISSING, "Scale the loss, and skip steps that [overflow](runs.md#overflows)")
    initial_scale: float = setting(65536.0, "The first loss scale. It halves at each overflow")
    growth_interval: int = setting(2000, "The loss scale doubles after this many clean steps", at_least(1))
    min_scale: float = setting(1.0, "The lowest loss scale", POSITIVE)
    max_scale: float = setting(
        2.0**24, "The highest loss scale", Rule(lambda scale: 0 < scale <= 2**64, "more than 0 and at most 2^64")
    )
    max_skips: int = setting(50, "Stop after this many overflows in a row", at_least(1), _COMPUTING)


@dataclass(frozen=True)
class SyntheticConfig:
    num_classes: int = setting(1000, "The classes of `data=synthetic`", between(1, 10**6))
    train_images: int = setting(1_281_167, "The training images of `data=synthetic`", between(1, 10**8))
    val_images: int = setting(256, "The validation images of `data=synthetic`", between(1, 10**8))


@dataclass(frozen=True)
class DataConfig:
    name: str = setting(MISSING, "What `data=` chose", one_of(*options_of("data")))
    # A dataset is known by its fingerprint, so a resume may find and read the same images in another way.
    root: str | None = setting(
        None, "The dataset's folder, for `data=imagenet`, `folder` or `torchvision`", None, _NOTHING, by_node=True
    )
    dataset: str | None = setting(
        None, "The [public set](datasets.md#public-sets) of `data=torchvision`", None, _COMPUTING
    )
    labels: str | None = setting(
        None, "The [table to read](datasets.md#tables), or `folders`", None, _COMPUTING, by_node=True
    )
    image_column: str | None = setting(
        None, "The table's column of images, if no heading settles that", None, _COMPUTING
    )
    label_column: str | None = setting(None, "The table's column of labels", None, _COMPUTING)
    split_column: str | None = setting(None, "The table's column of splits, or `none`", None, _COMPUTING)
    encoding: str | None = setting(
        None, "The encoding of label files that are not UTF-8, such as `cp1252`", None, _COMPUTING
    )
    val_split: str | None = setting(None, "The split to validate on, such as `test`", None, _COMPUTING)
    holdout: float | None = setting(
        None,
        "[Validate on this share](datasets.md#splits) of each training class",
        Rule(lambda share: 0 < share < 1, "more than 0 and less than 1"),
    )
    image_size: int = setting(II("recipe.image_size"), "A training crop's side, 24 or more", _CROP_SIZE)
    start_size: int | None = setting(None, "Crops grow from this size to `data.image_size`", _CROP_SIZE)
    rise_epochs: list[float] | None = setting(None, "Crops grow between these two epochs", _TWO_EPOCHS)
    rise_steps: int | None = setting(
        None,
        "Crops grow in this many jumps, as each size costs a graph and a choice of kernels. Unset, by 8 px at a time",
        at_least(1),
    )
    eval_size: int | None = setting(None, "The evaluation crop's side", between(8, MAX_PIXELS))
    eval_resize: int | None = setting(
        None,
        "The short side before the evaluation crop. With `squash` or `pad` the two are equal",
        between(8, MAX_PIXELS),
    )
    interpolation: str = setting(
        "bilinear",
        "The resizing filter, for training and validation. It [follows the weights](models.md#preprocessing)",
        one_of("bilinear", "bicubic"),
    )
    fit: str = setting(
        "crop",
        "[How an image that is not square](datasets.md#fitting-the-data) fills the input: `crop`, `squash` or `pad`",
        one_of("crop", "squash", "pad"),
    )
    mean: list[float] | None = setting(
        None,
        "The means of red, green and blue, on a scale of 0 to 1. Unset, ImageNet's",
        Rule(lambda rgb: len(rgb) == 3 and all(0 <= each <= 1 for each in rgb), "three values from 0 to 1"),
    )
    std: list[float] | None = setting(
        None,
        "The deviations of red, green and blue",
        Rule(lambda rgb: len(rgb) == 3 and all(0 < each <= 1 for each in rgb), "three values above 0, up to 1"),
    )
    value_range: list[float] | None = setting(
        None,
        "`[BLACK,WHITE]` for [deep images](datasets.md#deep-images), such as `[0,4095]`. Unset, the dataset's own",
        Rule(
            lambda ends: len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf,
            "the values of black and white, such as [0,4095]",
        ),
    )
    exif_orientation: bool = setting(
        False, "Turn photos upright. On for `data=folder`; off for ImageNet, as in published results"
    )
    resize_on: str = setting(
        "host",  # what a stored config without the key ran
        "[Where training crops are resized](datasets.md#resizing-on-the-device): `auto`, `host` or `device`",
        one_of("auto", "host", "device"),
        _COMPUTING,
    )
    max_damaged: float = setting(
        0.01, "The share of each split's images that may be [damaged](datasets.md#damaged-files)", FRACTION, _COMPUTING
    )
    workers: int | None = setting(
        None,
        "Loader processes per rank. 0 loads in the training process. Unset, [from the cores](datasets.md#workers)",
        between(0, 1024),
        _NOTHING,
        by_node=True,
    )
    timeout_seconds: float = setting(
        300.0, "The longest [wait for data](runs.md#stalls)", POSITIVE, _NOTHING, by_node=True
    )
    synthetic: SyntheticConfig = field(default_factory=SyntheticConfig)


@dataclass(frozen=True)
class RecipeConfig:
    """A recipe as published. Unset `data`, `train` and `optim` values are derived from it, rescaled."""

    name: str = setting(MISSING, "What `recipe=` chose")
    epochs: int = setting(
        MISSING,
        "The published length, before it is [fitted to the run](recipes.md#fitting-a-recipe-to-your-run)",
        between(1, MAX_EPOCHS),
    )
    batch_size: int = setting(MISSING, "The published batch", at_least(1))
    lr: float = setting(MISSING, "The rate at the published batch", POSITIVE)
    weight_rms: float | None = setting(
        None, "If set, `recipe.lr` is for weights of this size, and scales with `model.weight_rms`", POSITIVE
    )
    min_steps: int = setting(
        0, "On a small set, `train.epochs` is raised until there are this many steps", between(0, MAX_EPOCHS)
    )
    warmup_epochs: float = setting(0.0, "The published warm-up", at_least(0))
    milestones: list[float] = setting([], "The published milestones", EPOCHS)
    image_size: int = setting(224, "The published crop", between(1, MAX_PIXELS))
    start_size: int | None = setting(None, "The size that the published crop grows from", between(1, MAX_PIXELS))
    rise_epochs: list[float] = setting([0.0, 0.0], "The epochs between which the published crop grows", _TWO_EPOCHS)
    eval_size: int = setting(224, "The published evaluation crop", between(1, MAX_PIXELS))
    eval_resize: int = setting(256, "The short side before the published evaluation crop", between(1, MAX_PIXELS))
    eval_every_epochs: int = setting(1, "The epochs between the recipe's evaluations", at_least(1), _COMPUTING)


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = setting(II("recipe.epochs"), "The length of the run", between(1, MAX_EPOCHS), _SCHEDULE)
    batch_size: int = setting(
        II("recipe.batch_size"),
        "Global, over ranks and accumulation. It must split into equal batches of 2 or more",
        at_least(1),
    )
    accumulate: Any = setting(
        1,
        "Batches per update on each rank. `auto` takes the least that [fits the card](runs.md#memory)",
        Rule(lambda value: value == "auto" or (type(value) is int and value >= 1), "1 or more, or auto"),
        _COMPUTING,
    )
    max_steps: int | None = setting(
        None, "Stop after this step, evaluate and save. The schedule is unchanged", at_least(1), _COMPUTING
    )
    target_top1: float | None = setting(
        None,
        "[Stop early](runs.md#stopping-early) at this percentage",
        Rule(lambda percent: 0 < percent <= 100, "a percentage, such as 75.9"),
        _COMPUTING,
    )
    patience: int | None = setting(None, "Stop after this many evaluations without a gain", at_least(1), _COMPUTING)
    loss: str = setting(
        "cross_entropy",
        "`cross_entropy` or [`bce`](ops.md#binary-cross-entropy). Validation loss is always plain cross-entropy",
        one_of("cross_entropy", "bce"),
    )
    label_smoothing: float = setting(
        0.0, "The share of each target that is spread over all classes, in training only", FRACTION
    )
    bce_threshold: float | None = setting(
        None, "With `train.loss=bce`, make targets above this 1, and the rest 0", BELOW_ONE
    )
    bce_sum_classes: bool = setting(False, "With `train.loss=bce`, sum over the classes, and do not average")
    balance: str = setting(
        "none",
        "Even out [unequal classes](models.md#unequal-classes) by loss `weights` or by `sampling`",
        one_of("none", "weights", "sampling"),
    )
    sync_batch_norm: bool = setting(False, "BatchNorm statistics over all ranks. Rules out the CUDA graph")
    compress_gradients: bool = setting(False, "All-reduce gradients in fp16. Needs a loss scale")


@dataclass(frozen=True)
class EvalConfig:
    every_epochs: int = setting(
        II("recipe.eval_every_epochs"),
        "Epochs between evaluations. The last step is always evaluated",
        at_least(1),
        _COMPUTING,
    )
    cache: bool = setting(
        True, "[Keep the validation crops](runs.md#validation) between evaluations, where they fit", None, _NOTHING
    )
    classes: str = setting(
        "all",
        "For `mode=eval` on a [subset of the classes](commands.md#eval): with `present`, the model chooses only "
        "among those that have images",
        one_of("all", "present"),
        _COMPUTING,
    )


@dataclass(frozen=True)
class OptimConfig:
    name: str = setting(
        "sgd",
        "The optimizer: `sgd`, or [`adamw`, `lars`, `lamb`](ops.md#optimizers)",
        one_of("sgd", "adamw", "lars", "lamb"),
    )
    lr: float | None = setting(None, "The peak learning rate. Unset, the recipe's, scaled to the batch", at_least(0))
    backbone_lr_factor: float = setting(1.0, "The share of the rate that all but the classifier get", POSITIVE)
    schedule: str = setting(
        MISSING,
        "How the rate falls after warm-up: `step`, `cosine`, `one_cycle` (linear) or `polynomial`. Skipped steps count",
        one_of("step", "cosine", "one_cycle", "polynomial"),
    )
    decay_to: float = setting(0.0, "The share of the rate at which any schedule but `step` would end", FRACTION)
    power: float = setting(2.0, "The power of `optim.schedule=polynomial`", POSITIVE)
    milestones: list[float] | None = setting(None, "The epochs at which `step` lowers the rate", EPOCHS, _SCHEDULE)
    gamma: float = setting(0.1, "What each of `optim.milestones` multiplies the rate by", FRACTION)
    warmup_epochs: float | None = setting(
        None, "The epochs of a linear rise in the rate, which may be fractional", at_least(0), _SCHEDULE
    )
    warmup_from: float = setting(0.01, "The share of the rate that the warm-up rises from", FRACTION)
    momentum: float = setting(MISSING, "As in `torch.optim.SGD`. For AdamW and LAMB it is β₁", BELOW_ONE)
    nesterov: bool = setting(False, "As in `torch.optim.SGD`")
    weight_decay: float = setting(MISSING, "As in `torch.optim.SGD`", at_least(0))
    norm_weight_decay: float = setting(
        II("optim.weight_decay"),
        "The decay of BatchNorm's weights and biases. Unset, `optim.weight_decay`",
        at_least(0),
    )
    bias_weight_decay: float = setting(
        II("optim.weight_decay"),
        "The decay of the classifier's bias. LARS and LAMB apply no trust ratio where the decay is 0",
        at_least(0),
    )
    decoupled_decay: bool = setting(
        False,
        "For SGD and AdamW: each step shrinks the weights by the decay × the schedule's factor, whatever the rate and "
        "outside the momentum",
    )
    max_grad_norm: float | None = setting(None, "Clip gradients to this global norm. Unset, 1 for LAMB", POSITIVE)


@dataclass(frozen=True)
class AugmentConfig:
    min_area: float = setting(
        0.08,
        "The smallest share of an image in a crop",
        Rule(lambda share: 0 < share <= 1, "more than 0 and at most 1"),
    )
    aspect: list[float] = setting(
        [3 / 4, 4 / 3], "The range of a crop's width over its height", pair(0.01, 100, "a range within [0.01,100]")
    )
    interpolation: str = setting(
        II("data.interpolation"),
        "The resizing filter for training alone. `random` picks one for each view. Unset, `data.interpolation`",
        one_of("bilinear", "bicubic", "random"),
    )
    padding: int = setting(
        0, "Put a black border this wide around each crop, and cut the view from a random place", between(0, MAX_PIXELS)
    )
    hflip: float = setting(0.5, "The chance of a left-right flip", FRACTION)
    vflip: float = setting(0.0, "The chance of an up-down flip", FRACTION)
    color_jitter: float = setting(
        0.0, "The largest change in brightness, contrast and saturation, as in torchvision's ColorJitter", FRACTION
    )
    hue: float = setting(0.0, "The largest change in hue", Rule(lambda turn: 0 <= turn <= 0.5, "between 0 and 0.5"))
    policy: str = setting(
        "none",
        "torchvision's TrivialAugmentWide (`trivial`) or RandAugment (`rand`), or "
        "[timm's RandAugment](datasets.md#policies) such as `rand-m7-mstd0.5-inc1`",
    )
    erasing: float = setting(0.0, "The chance of random erasing", FRACTION)
    repeats: int = setting(1, "Views of each image in a global batch. An epoch keeps its steps", between(1, 1024))
    group_repeats: bool = setting(
        False, "Keep an image's views close, so that they share one decode. Otherwise they are spread over the ranks"
    )
    mixup: float = setting(
        0.0, "Mixup's alpha. As in torchvision, an image mixes with the one before it in its rank's batch", at_least(0)
    )
    cutmix: float = setting(0.0, "CutMix's alpha. With mixup too, each batch gets one of them", at_least(0))


@dataclass(frozen=True)
class EmaConfig:
    decay: float | None = setting(
        None, "Keep a [moving average](recipes.md#the-moving-average) of the weights", BELOW_ONE
    )
    half_life_steps: float | None = setting(None, "The moving average's half-life, in place of `ema.decay`", POSITIVE)
    every_steps: int = setting(1, "Steps between updates of the moving average", at_least(1))

    @property
    def is_on(self) -> bool:
        return self.decay is not None or self.half_life_steps is not None


@dataclass(frozen=True)
class DistillConfig:
    # A teacher is known by its digest, so a resume may find it in another place.
    teacher: str | None = setting(
        None, "[Weights](models.md#sources) of a network whose outputs to learn from", None, _COMPUTING
    )
    weight: float = setting(0.5, "The teacher's share of the loss. The labels have the rest", FRACTION)
    temperature: float = setting(
        1.0, "Both networks' logits are divided by it", Rule(lambda value: 0.01 <= value <= 100, "from 0.01 to 100")
    )


@dataclass(frozen=True)
class AuditConfig:
    at_start: bool | None = setting(
        None,
        "[Audit](../design/checks.md#audit) the fused ops before training. Unset, on a GPU or with `audit.every_steps`",
        None,
        _NOTHING,
    )
    every_steps: int | None = setting(None, "Repeat the audit, and plot its errors", at_least(1), _NOTHING)


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = setting(50, "Steps between logged points", at_least(1), _NOTHING)


@dataclass(frozen=True)
class CheckpointConfig:
    every_minutes: float | None = setting(
        10.0,
        "Save this often, on stopping, and after each epoch (in a small fine-tune, each evaluation)",
        POSITIVE,
        _NOTHING,
        by_node=True,
    )
    every_steps: int | None = setting(None, "Save after this many steps too", at_least(1), _NOTHING, by_node=True)
    best_by: str = setting(
        "top1", "What `best.pt` is chosen by: `top1` or `balanced_top1`", one_of("top1", "balanced_top1"), _NOTHING
    )


@dataclass(frozen=True)
class ProfileConfig:
    steps: list[int] | None = setting(
        None,
        "`[FIRST,LAST]`: [trace](runs.md#profiling) these steps",
        pair(1, math.inf, "[FIRST,LAST], such as [20,22]"),
        _NOTHING,
        by_node=True,
    )


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = setting(
        None,
        "[The run directory](files.md#the-run-directory). Unset, `runs/DATE_MODEL_PRECISION_OPS`",
        None,
        _NOTHING,
        by_node=True,
    )
    name: str | None = setting(
        None,
        "Added to the folder's name in TensorBoard. In a sweep, what varies",
        Rule(_is_free_folder_name, f"a name for a new folder: at most {MAX_NAME_BYTES} bytes, no / or control codes"),
        _NOTHING,
        by_node=True,
    )
    time_limit_minutes: float | None = setting(
        None, "Save and [stop](runs.md#stopping) this long after starting", POSITIVE, _NOTHING, by_node=True
    )
    dry: bool = setting(False, "What `--dry-run` sets", None, _NOTHING)


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    ops: OpsConfig = field(default_factory=OpsConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    data: DataConfig = field(default_factory=DataConfig)
    recipe: RecipeConfig = field(default_factory=RecipeConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    log: LogConfig = field(default_factory=LogConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    run: RunConfig = field(default_factory=RunConfig)
    mode: str = setting("train", "`train`, or `eval` to only [evaluate](commands.md#eval)", one_of("train", "eval"))
    device: str = setting(
        "auto",
        "`cuda` (ROCm too) or `cpu`. `auto` stops if there is a GPU that torch cannot use",
        one_of("auto", "cuda", "cpu"),
        _COMPUTING,
        by_node=True,
    )
    cuda_graph: bool | None = setting(
        None,
        "Replay steps as a [CUDA graph](runs.md#the-cuda-graph). Unset, on a GPU with the fused optimizer",
        None,
        _COMPUTING,
    )
    compile: bool = setting(False, "Use [torch.compile](runs.md#torchcompile)", None, _COMPUTING)
    seed: int = setting(
        0,
        "Sets initial weights, sample order and augmentation, whatever `ops` is",
        Rule(lambda seed: 0 <= seed < 2**63, "between 0 and 2^63"),
    )
    deterministic: bool = setting(False, "Deterministic algorithms only: no cuDNN autotuning or `ops.conv` timing")
    callbacks: list[str] = setting(
        [], "[Callbacks](python.md#callbacks) by name, such as `[my_module:MyLogger]`", None, _NOTHING, by_node=True
    )
