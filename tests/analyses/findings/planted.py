"""Trains a small model, with the one fault that the argument names or with none."""

import sys
import time

import torch
from torch import nn

FAULT = sys.argv[1]
SAMPLE = torch.ones(16 * 256)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 32 * 12

    def __getitem__(self, index):
        if FAULT == "slow_dataset":
            time.sleep(0.005)
        return SAMPLE


class Loss(nn.Module):
    def forward(self, hidden, tag):
        return hidden.sum() * len(tag)


# Only these two runs build an optimizer, which takes seconds to import.
if "optimizer" in FAULT:
    model, rows = nn.Sequential(nn.Linear(256, 4), *(nn.LayerNorm(4) for _ in range(60))), 8
    optimizer = torch.optim.AdamW(model.parameters(), fused=FAULT == "fused_optimizer")
else:
    model, rows = nn.Sequential(*(nn.Linear(256, 256) for _ in range(5))), 512
    optimizer = None
criterion = torch.compile(Loss(), backend="eager") if "compile" in FAULT else Loss()
history = []

for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), batch_size=32)):  # slow_dataset
    hidden = model(batch.view(-1, 256)[:rows])
    if FAULT == "leak":
        history.append(hidden.detach().repeat(4, 1))  # leak
    if FAULT == "large_temporary":
        torch.empty(2**26)[0] = 1  # large_temporary
    loss = criterion(hidden, "x" * (step + 1 if FAULT == "recompiles" else 1))  # recompiles
    model.zero_grad()
    loss.backward()
    if optimizer is not None:
        optimizer.step()  # unfused_optimizer
