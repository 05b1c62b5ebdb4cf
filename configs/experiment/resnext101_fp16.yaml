# @package _global_
# ResNeXt101 (32x4d) on ImageNet in fp16, with recipe=paddle.
defaults:
  - override /model: resnext101_32x4d
  - override /precision: fp16
  - override /recipe: paddle
  - override /data: imagenet
