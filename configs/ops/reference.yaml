loss: reference
accuracy: reference
optimizer: reference
norm: reference
input: reference
conv: reference
