# Stock PyTorch, which the fused ops are checked against.
loss: reference
accuracy: reference
optimizer: reference
norm: reference
input: reference
conv: reference
