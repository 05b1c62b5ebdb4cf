name: bf16
loss_scaling: false
