# halfstep's ops: Triton kernels on a GPU, and their portable form elsewhere.
loss: fused
accuracy: fused
optimizer: fused
norm: fused
input: fused
conv: auto
