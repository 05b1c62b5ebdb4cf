# @package _global_
# torchvision's second ImageNet recipe (IMAGENET1K_V2).
recipe:
  name: v2
  epochs: 600
  batch_size: 1024
  lr: 0.5
  warmup_epochs: 5
  image_size: 176
  eval_resize: 232
train:
  label_smoothing: 0.1
optim:
  schedule: cosine
  momentum: 0.9
  weight_decay: 2.0e-5
  norm_weight_decay: 0
augment:
  policy: trivial
  erasing: 0.1
  repeats: 4
  mixup: 0.2
  cutmix: 1.0
ema:
  decay: 0.99998
  every_steps: 32
