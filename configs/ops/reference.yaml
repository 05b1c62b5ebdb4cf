loss: reference
accuracy: reference
optimizer: reference
