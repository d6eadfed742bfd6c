# %% [markdown]
# # Change the default device
#
# Make tensors and modules on a device without passing `device=` to each of them.

# %%
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import opscope

device = opscope.best_device()
print("The best device here is", device)

# %% [markdown]
# ## For a block
#
# The default ends with the block, and an explicit `device=` wins over it. The `meta` device, which
# has shapes but no data, shows this on any machine.

# %%
with opscope.default_device("meta"):
    huge = nn.Linear(100_000, 100_000)
    explicit = torch.ones(3, device="cpu")
after = torch.ones(3)

places = [str(tensor.device) for tensor in (huge.weight, explicit, after)]
print(places)
assert places == ["meta", "cpu", "cpu"]

# %% [markdown]
# ## For the whole program
#
# Samplers and optimizers' step counters stay on the host, so a shuffling `DataLoader` keeps
# working.

# %%
opscope.set_default_device("auto")

model = nn.Linear(16, 1)
optimizer = torch.optim.Adam(model.parameters())
data = TensorDataset(torch.randn(64, 16), torch.randn(64, 1))
for inputs, targets in DataLoader(data, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()

opscope.set_default_device(None)
print("Trained on", loss.device)
assert loss.device.type == device.type

# %% [markdown]
# ## Move what exists already
#
# `opscope.to` follows containers to any depth, and moves an optimizer's state with its model.

# %%
opscope.to((model, optimizer), "cpu")
batch = opscope.to({"tokens": torch.arange(4), "masks": [torch.ones(4)], "id": 7}, device)

print(batch)
assert optimizer.state[model.weight]["exp_avg"].device.type == "cpu"
assert batch["masks"][0].device.type == device.type

# %% [markdown]
# For a script that you would rather not edit, run `opscope run --default-device auto script.py`.
# [Running on another device](/porting.md#a-default-device) lists what a default cannot reach.
