import torch
from torch import nn

import opscope

device = opscope.best_device()
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(32, 64, device=device)
labels = torch.randint(10, (32,), device=device)

for _ in range(12):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()

torch.get_device_module(device).synchronize()
print(f"loss {loss.item():.2f} on {loss.device}")
