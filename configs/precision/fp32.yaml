name: fp32
loss_scaling: false
