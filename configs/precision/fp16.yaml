# Half precision, with fp32 weights and a dynamic loss scale.
name: fp16
loss_scaling: true
