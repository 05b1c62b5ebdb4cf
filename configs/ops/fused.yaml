loss: fused
accuracy: fused
optimizer: fused
norm: fused
input: fused
conv: auto
