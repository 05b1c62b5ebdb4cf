name: resnet20
