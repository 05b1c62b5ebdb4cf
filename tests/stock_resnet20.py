"""`experiment=fashion_mnist` in stock PyTorch and torchvision, with nothing of halfstep's.

    python tests/stock_resnet20.py ROOT EPOCHS SEED

prints the top-1 on the test images, for docs/design/benchmarks.md.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.new_channels = outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.new_channels else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x):
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.new_channels:
            zeros = x.new_zeros(len(x), self.new_channels // 2, *branch.shape[2:])
            x = torch.cat([zeros, x[:, :, ::2, ::2], zeros], 1)
        return (branch + x).relu()


class ResNet20(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = nn.Sequential(Block(16, 16), Block(16, 16), Block(16, 16))
        self.layer2 = nn.Sequential(Block(16, 32), Block(32, 32), Block(32, 32))
        self.layer3 = nn.Sequential(Block(32, 64), Block(64, 64), Block(64, 64))
        self.fc = nn.Linear(64, classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images):
        x = self.bn1(self.conv1(images)).relu()
        return self.fc(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def top1_after_training(root, epochs, seed):
    torch.manual_seed(seed)
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    plain = transforms.Compose([transforms.Grayscale(3), transforms.ToTensor(), normalize])
    augmented = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip(), plain])
    train = DataLoader(datasets.FashionMNIST(root, transform=augmented), 128, shuffle=True, drop_last=True)
    test = DataLoader(datasets.FashionMNIST(root, train=False, transform=plain), 128)

    model = ResNet20(10).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    steps = epochs * len(train)
    warmup = round(steps / 5)

    def factor(step):
        return 0.01 + 0.99 * step / warmup if step < warmup else (steps - step) / (steps - warmup)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(epochs):
        for images, labels in train:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        hits = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in test)
    return 100 * hits / len(test.dataset)


if __name__ == "__main__":
    print(f"{top1_after_training(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):.2f}")
