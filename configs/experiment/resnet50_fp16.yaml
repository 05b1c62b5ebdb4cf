# @package _global_
# ResNet-50 on ImageNet in fp16, with recipe=paddle.
defaults:
  - override /model: resnet50
  - override /precision: fp16
  - override /recipe: paddle
  - override /data: imagenet
