# @package _global_
# The fp16 recipe of PaddlePaddle/models.
defaults:
  - classic
  - _self_

recipe:
  name: paddle
  epochs: 120
  milestones: [30, 60, 90]
precision:
  initial_scale: 128
