# @package _global_
# He, Zhang, Ren and Sun (2016), section 4.2. Their 64,000 steps are 164 epochs of CIFAR-10.
recipe:
  name: cifar
  epochs: 164
  batch_size: 128
  lr: 0.1
  milestones: [82, 123]
  image_size: 32
  eval_size: 32
  eval_resize: 32
model:
  stem: small
  init: fan_in
data:
  fit: squash  # so that the whole of an image is seen, square or not
optim:
  schedule: step
  momentum: 0.9
  weight_decay: 1.0e-4
augment:
  min_area: 1
  aspect: [1, 1]
  padding: 4
