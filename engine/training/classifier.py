"""Fits a new classifier to a pretrained network's frozen features, by ridge regression.

A random classifier's first gradients would damage the features, and a few hundred images are too few to repair them.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.batches import BatchSource, EvalImages, TrainImages
from halfstep.data.sampler import Request
from halfstep.data.user.dataset import UserImages
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.loading.loaders import DataLoaders, Loader
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.step import TrainStep
from halfstep.models.weights import classifier_keys
from halfstep.ops.runtime.precision import autocast

IMAGES = 2048  # shared among the classes. More would improve it less than the first steps of training do
FEWEST_OF_A_CLASS = 8
MOST_CLASSES = 2048  # the fit takes memory by their square
_PENALTIES = torch.logspace(-2, 2, 9).tolist()  # times the features' mean squared singular value
_SCALES = torch.logspace(0, 5, 21, base=2).tolist()


@torch.no_grad()
def fit_classifier(train_step: TrainStep, loaders: DataLoaders) -> int:
    """On this rank alone. Returns how many images it used, which is 0 for a classifier that it cannot fit."""
    layer = _classifier_of(train_step)
    if not (isinstance(layer, nn.Linear) and layer.bias is not None and layer.out_features <= MOST_CLASSES):
        return 0
    features, labels = _features(train_step, loaders, layer)
    if features.ndim != 2:
        return 0
    if not features.isfinite().all():
        raise UserError(f"model.weights overflow in {train_step.config.precision.name}. Try precision=bf16 or fp32.")
    weight, bias = ridge_classifier(features, labels, layer.out_features, train_step.config.train.label_smoothing)
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)
    return len(labels)


def ridge_classifier(features: Tensor, labels: Tensor, classes: int, label_smoothing: float) -> tuple[Tensor, Tensor]:
    """Regresses the one-hot labels on the features. Leave-one-out predictions choose the penalty and the logits' scale.

    Args:
        features: (N, D).
        labels: int64 (N,).

    Returns:
        A linear layer's weight (classes, D) and bias (classes,), in fp64.
    """
    features = features.double()
    targets = F.one_hot(labels, classes).double() - 0.5  # a softmax ignores the shift, and a sigmoid needs it
    mean_feature, mean_target = features.mean(0), targets.mean(0)
    left, singular, right = torch.linalg.svd(features - mean_feature, full_matrices=False)
    projected, variances = left.T @ (targets - mean_target), singular.square()

    def left_out(penalty: Tensor) -> Tensor:
        """Each image's prediction by a fit to all the others, which has a closed form."""
        shrinkage = variances / (variances + penalty)
        residuals = targets - mean_target - left @ (shrinkage[:, None] * projected)
        leverage = left.square() @ shrinkage + 1 / len(labels)
        return targets - residuals / (1 - leverage[:, None])

    unit = variances.mean().clamp(min=torch.finfo(torch.float32).tiny)  # the features may all be the same
    penalty = min((unit * factor for factor in _PENALTIES), key=lambda each: F.mse_loss(left_out(each), targets).item())
    predictions = left_out(penalty)
    scale = min(_SCALES, key=lambda each: F.cross_entropy(each * predictions, labels, label_smoothing=label_smoothing))
    weight = (projected.T * (singular / (variances + penalty))) @ right
    return scale * weight, scale * (mean_target - weight @ mean_feature)


def _classifier_of(train_step: TrainStep) -> nn.Module | None:
    """None if the model has several."""
    names = {key.rpartition(".")[0] for key in classifier_keys(train_step.config.model.architecture)}
    return train_step.model.get_submodule(names.pop()) if len(names) == 1 else None


def _features(train_step: TrainStep, loaders: DataLoaders, classifier: nn.Module) -> tuple[Tensor, Tensor]:
    """What the classifier is given for some of the training images, and their labels."""
    samples, batch_size = _chosen_samples(loaders.data), loaders.sampler.micro_batch_size
    chunks = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
    loader = Loader(_unaugmented(loaders.data), batch_size, loaders.workers, loaders.world, loaders.timeout)
    features, labels = [], []
    # A ViT's are a view of its class token, which would keep every other token alive.
    hook = classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].clone()))
    with hook, train_step.in_evaluation_mode(), closing(loader.load(Request(chunk, []) for chunk in chunks)) as loaded:
        for batch in loader.on_device(loaded):
            with autocast(loaders.world.device, train_step.dtype):
                train_step.model(train_step.normalize(batch.pixels))
            labels.append(batch.labels.clone())
    return torch.cat(features), torch.cat(labels)


def _chosen_samples(data: Dataset) -> list[int]:
    """Spread evenly through each class."""
    most = max(IMAGES // len(data.classes), FEWEST_OF_A_CLASS)
    if data.labels is None:
        groups, most = [np.arange(len(data.train))], most * len(data.classes)
    else:
        groups = [np.flatnonzero(data.labels == label) for label in range(len(data.classes))]
    chosen = [group[np.linspace(0, len(group) - 1, min(most, len(group)), dtype=int)] for group in groups]
    return np.sort(np.concatenate(chosen)).tolist()


def _unaugmented(data: Dataset) -> BatchSource:
    """The training images, cropped as validation's are."""
    if isinstance(data.train, TrainImages) and isinstance(data.val, EvalImages):
        return replace(data.val, split=data.train.split)
    if isinstance(data.train, UserImages) and isinstance(data.val, UserImages):
        return replace(data.val, dataset=data.train.dataset)
    return data.val  # the same noise
