# @package _global_
# A few epochs from model.weights, on your own photos.
recipe:
  name: finetune
  epochs: 3
  batch_size: 32
  lr: 5.0e-4
  warmup_epochs: 0.3
train:
  label_smoothing: 0.1
optim:
  name: adamw
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.01
  norm_weight_decay: 0
augment:
  min_area: 0.35
