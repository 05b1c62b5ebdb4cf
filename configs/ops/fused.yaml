loss: fused
accuracy: fused
optimizer: fused
