name: resnext101_32x4d
