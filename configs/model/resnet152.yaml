name: resnet152
