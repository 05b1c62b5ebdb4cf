# Full precision, with TF32 off.
name: fp32
loss_scaling: false
