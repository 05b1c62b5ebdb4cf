# @package _global_
# torchvision's first ImageNet recipe (IMAGENET1K_V1).
recipe:
  name: classic
  epochs: 90
  batch_size: 256
  lr: 0.1
  milestones: [30, 60]
optim:
  schedule: step
  momentum: 0.9
  weight_decay: 1.0e-4
