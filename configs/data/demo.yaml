# @package _global_
# Generated images, and a run that is short enough for a laptop. No other dataset changes the recipe.
data:
  name: demo
  image_size: 32
model:
  zero_init_residual: true
train:
  epochs: 3
  batch_size: 32
optim:
  warmup_epochs: 0.5
log:
  every_steps: 10
