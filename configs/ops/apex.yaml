loss: apex
accuracy: reference
optimizer: apex
