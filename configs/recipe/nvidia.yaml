# @package _global_
# NVIDIA/DeepLearningExamples. For its 250-epoch form: recipe.epochs=250 augment.mixup=0.2
recipe:
  name: nvidia
  epochs: 90
  batch_size: 256
  lr: 0.256
  warmup_epochs: 8
train:
  label_smoothing: 0.1
optim:
  schedule: cosine
  warmup_from: 0.125
  momentum: 0.875
  weight_decay: ${if_resnext:${model.name},6.103515625e-5,3.0517578125e-5}
  norm_weight_decay: 0
