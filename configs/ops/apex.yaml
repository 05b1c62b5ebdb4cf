loss: apex
accuracy: reference
optimizer: apex
norm: reference
input: reference
conv: reference
