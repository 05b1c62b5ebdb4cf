# @package _global_
# recipe=cifar, cut to what a laptop can train: a tenth of the epochs, on a schedule that suits a short run.
defaults:
  - override /model: resnet20
  - override /recipe: cifar
  - override /data: torchvision
data:
  dataset: FashionMNIST
recipe:
  epochs: 15
  warmup_epochs: 3
  milestones: []
  image_size: 28
  eval_size: 28
  eval_resize: 28
train:
  label_smoothing: 0.1
optim:
  schedule: one_cycle
  nesterov: true
  weight_decay: 5.0e-4
augment:
  padding: 2
