# @package _global_
# Modelled on libffcv/ffcv-imagenet's 32-epoch recipe, whose learning rate of 1.7 is for a batch of 4096.
recipe:
  name: fast
  epochs: 32
  batch_size: 1024
  lr: 0.425
  warmup_epochs: 2
  start_size: 160
  image_size: 192
  rise_epochs: [23, 27]
train:
  label_smoothing: 0.1
optim:
  schedule: one_cycle
  warmup_from: 1.0e-4
  momentum: 0.9
  weight_decay: 1.0e-4
  norm_weight_decay: 0
