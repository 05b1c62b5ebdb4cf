# Any of timm's classifiers, such as model.arch=resnet50d.
name: timm
