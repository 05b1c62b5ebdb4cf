# bfloat16, with fp32 weights and no loss scale.
name: bf16
loss_scaling: false
