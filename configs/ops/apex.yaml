# NVIDIA apex's loss and optimizer, and stock PyTorch for the rest.
loss: apex
accuracy: reference
optimizer: apex
norm: reference
input: reference
conv: reference
