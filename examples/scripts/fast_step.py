import torch
from torch import nn

import opscope


def standardize(batch):
    return (batch - batch.mean(dim=1, keepdim=True)) / batch.std(dim=1, keepdim=True)


device = opscope.best_device()
model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(512, 128, device=device)
labels = torch.randint(10, (512,), device=device)

for _ in range(30):
    optimizer.zero_grad()
    batch = standardize(inputs)
    loss = nn.functional.cross_entropy(model(batch), labels)
    loss.backward()
    optimizer.step()
