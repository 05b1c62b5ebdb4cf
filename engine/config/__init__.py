"""The schema of the configuration. docs/configuration.md explains each key."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import II, MISSING


@dataclass
class ModelConfig:
    name: str = MISSING
    zero_init_residual: bool = False
    weights: str | None = None
    use_ema: bool = False
    freeze_backbone: bool = False
    drop_path: float = 0.0
    init: str = "torchvision"
    weights_prefix: str | None = None
    classes: str | None = None


@dataclass
class OpsConfig:
    loss: str = MISSING
    accuracy: str = MISSING
    optimizer: str = MISSING
    norm: str = MISSING
    input: str = MISSING
    conv: str = "reference"  # the default for stored configs that predate the key, as for any op added later


@dataclass
class PrecisionConfig:
    name: str = MISSING
    loss_scaling: bool = MISSING
    initial_scale: float = 65536.0
    growth_interval: int = 2000
    min_scale: float = 1.0
    max_scale: float = 2.0**24
    max_skips: int = 50


@dataclass
class SyntheticConfig:
    num_classes: int = 1000
    train_images: int = 1_281_167
    val_images: int = 256


@dataclass
class DataConfig:
    name: str = MISSING
    root: str | None = None
    image_size: int = II("recipe.image_size")
    start_size: int | None = None
    rise_epochs: list[float] | None = None
    eval_size: int | None = None
    eval_resize: int | None = None
    workers: int | None = None
    holdout: float | None = None
    exif_orientation: bool = False
    max_damaged: float = 0.01
    synthetic: SyntheticConfig = field(default_factory=SyntheticConfig)
    rise_steps: int | None = None
    interpolation: str = "bilinear"
    fit: str = "crop"
    mean: list[float] | None = None
    std: list[float] | None = None
    value_range: list[float] | None = None
    timeout_seconds: float = 300.0
    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    encoding: str | None = None
    val_split: str | None = None
    dataset: str | None = None


@dataclass
class RecipeConfig:
    """A recipe as published. Unset `train` and `optim` values are derived from it, rescaled."""

    name: str = MISSING
    epochs: int = MISSING
    batch_size: int = MISSING
    lr: float = MISSING
    warmup_epochs: float = 0.0
    milestones: list[float] = field(default_factory=list)
    image_size: int = 224
    start_size: int | None = None
    rise_epochs: list[float] = field(default_factory=lambda: [0.0, 0.0])
    eval_size: int = 224
    eval_resize: int = 256


@dataclass
class TrainConfig:
    epochs: int = II("recipe.epochs")
    batch_size: int = II("recipe.batch_size")
    accumulate: Any = 1  # an int, or "auto" until a run has found one
    max_steps: int | None = None
    label_smoothing: float = 0.0
    sync_batch_norm: bool = False
    compress_gradients: bool = False
    loss: str = "cross_entropy"
    bce_threshold: float | None = None
    bce_sum_classes: bool = False
    target_top1: float | None = None
    patience: int | None = None
    balance: str = "none"


@dataclass
class EvalConfig:
    every_epochs: int = 1
    classes: str = "all"


@dataclass
class OptimConfig:
    name: str = "sgd"
    lr: float | None = None
    schedule: str = MISSING
    milestones: list[float] | None = None
    gamma: float = 0.1
    warmup_epochs: float | None = None
    warmup_from: float = 0.01
    momentum: float = MISSING
    nesterov: bool = False
    weight_decay: float = MISSING
    norm_weight_decay: float = II("optim.weight_decay")
    max_grad_norm: float | None = None
    bias_weight_decay: float = II("optim.weight_decay")
    decoupled_decay: bool = False
    decay_to: float = 0.0
    power: float = 2.0
    backbone_lr_factor: float = 1.0


@dataclass
class AugmentConfig:
    min_area: float = 0.08
    policy: str = "none"
    erasing: float = 0.0
    repeats: int = 1
    mixup: float = 0.0
    cutmix: float = 0.0
    group_repeats: bool = False
    interpolation: str = II("data.interpolation")
    hflip: float = 0.5
    vflip: float = 0.0
    aspect: list[float] = field(default_factory=lambda: [3 / 4, 4 / 3])
    color_jitter: float = 0.0
    hue: float = 0.0


@dataclass
class EmaConfig:
    decay: float | None = None
    every_steps: int = 1
    half_life_steps: float | None = None

    @property
    def is_on(self) -> bool:
        return self.decay is not None or self.half_life_steps is not None


@dataclass
class AuditConfig:
    at_start: bool | None = None
    every_steps: int | None = None


@dataclass
class LogConfig:
    every_steps: int = 50


@dataclass
class CheckpointConfig:
    every_steps: int | None = None
    every_minutes: float | None = 10.0
    best_by: str = "top1"


@dataclass
class ProfileConfig:
    steps: list[int] | None = None


@dataclass
class RunConfig:
    dir: str | None = None
    time_limit_minutes: float | None = None
    name: str | None = None
    dry: bool = False


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    ops: OpsConfig = field(default_factory=OpsConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    data: DataConfig = field(default_factory=DataConfig)
    recipe: RecipeConfig = field(default_factory=RecipeConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    log: LogConfig = field(default_factory=LogConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    run: RunConfig = field(default_factory=RunConfig)
    mode: str = "train"
    device: str = "auto"
    cuda_graph: bool | None = None
    compile: bool = False
    seed: int = 0
    deterministic: bool = False
    eval: EvalConfig = field(default_factory=EvalConfig)
    callbacks: list[str] = field(default_factory=list)
