# @package _global_
# A few hundred steps or three epochs from model.weights, on your own photos.
recipe:
  name: finetune
  epochs: 3
  batch_size: 32
  lr: 5.0e-4
  # AdamW's steps do not grow with the weights, and timm's ResNets have weights ten times as large as torchvision's.
  weight_rms: 0.125
  warmup_epochs: 0.3
  min_steps: 200
model:
  fit_classifier: true
  freeze_statistics: true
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
