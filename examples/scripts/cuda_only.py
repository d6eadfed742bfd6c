import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(32, 64, device="cuda")
labels = torch.randint(10, (32,)).cuda()

for _ in range(12):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()

torch.cuda.synchronize()
print(f"loss {loss.item():.2f} on {loss.device}")
