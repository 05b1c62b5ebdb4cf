name: resnext50_32x4d
