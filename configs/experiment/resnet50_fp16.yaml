# @package _global_
defaults:
  - override /model: resnet50
  - override /precision: fp16
  - override /recipe: paddle
  - override /data: imagenet
