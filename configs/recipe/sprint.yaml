# @package _global_
# Modelled on MosaicML's "mild" recipe, at the length of their MLPerf v2.0 entry, without BlurPool.
recipe:
  name: sprint
  epochs: 29
  batch_size: 2048
  lr: 2.048
  warmup_epochs: 8
  start_size: 88
  image_size: 176
  rise_epochs: [11.6, 23.2]
  eval_resize: 232
  eval_every_epochs: 5  # it races the clock
model:
  init: mosaic
data:
  rise_steps: 4
train:
  loss: bce
  bce_sum_classes: true
  label_smoothing: 0.08
optim:
  schedule: cosine
  warmup_from: 0
  momentum: 0.875
  decoupled_decay: true
  # It is applied at each step whatever the rate, so it follows the batch to stay the same for an epoch.
  weight_decay: ${rescaled:5.0e-4,${train.batch_size},${recipe.batch_size}}
ema:
  half_life_steps: 100
  every_steps: 20
