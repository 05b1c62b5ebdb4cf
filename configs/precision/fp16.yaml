name: fp16
loss_scaling: true
