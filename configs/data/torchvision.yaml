# A classification set of torchvision.datasets, such as data.dataset=CIFAR10.
name: torchvision
