# @package _global_
defaults:
  - override /model: resnext101_32x4d
  - override /precision: fp16
  - override /recipe: paddle
  - override /data: imagenet
