"""A script with faults. Each is marked with its severity and kind, for a rehearsal of xpu."""

import argparse
import io

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="xpu")
device = torch.device(parser.parse_args().device)


def make_table(rows):
    return torch.zeros(rows, device="cuda")  # error hard_coded_device


def make_tables():
    return [make_table(rows) for rows in (2, 3)]


def make_inputs(device):
    return torch.ones(2, device=device), make_tables()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.scale = torch.ones(4)

    def forward(self, x):
        return self.linear(x) * self.scale  # error mixed_devices


class Eager(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.ones(4).cuda().cpu()  # error hard_coded_device


def main():
    make_inputs(device)
    x = torch.ones(2, 4, device=device)
    nn.Linear(2, 2).cuda()  # error hard_coded_device
    nn.Linear(2, 2).to("cuda:0")  # error hard_coded_device
    torch.cuda.synchronize()  # error hard_coded_device
    torch.cuda.Event(enable_timing=True).record()  # error hard_coded_device
    torch.cuda.FloatTensor([1.0])  # error hard_coded_device
    x.type("torch.cuda.HalfTensor")  # error hard_coded_device
    torch.Generator("cuda")  # error hard_coded_device
    torch.amp.GradScaler("cuda")  # warning hard_coded_device
    with torch.autocast("cuda"):  # warning hard_coded_device
        assert (x @ x.T).dtype == torch.float32
    with torch.device("cuda"):  # error hard_coded_device
        torch.ones(1)
    file = io.BytesIO()
    torch.save(x, file)
    torch.load(io.BytesIO(file.getvalue()), map_location="cuda")  # error hard_coded_device
    x + torch.load(io.BytesIO(file.getvalue()), map_location="cpu")  # error mixed_devices
    x + torch.from_numpy(np.ones(4))  # error mixed_devices
    x + torch.Tensor([1, 2, 3, 4])  # error mixed_devices
    x + torch.FloatTensor(4).zero_()  # error mixed_devices
    x.numpy()  # error numpy_on_device
    np.asarray(x[0])  # error numpy_on_device

    model = Model().to(device)
    for batch in DataLoader(Eager(), num_workers=1):
        model.linear(batch)  # error mixed_devices
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    weights, repeats = torch.ones(4), torch.ones(2, dtype=torch.int64, device=device)
    print("before", x.sum().item())
    for step, batch in enumerate(DataLoader(torch.ones(10_000, 4))):
        batch = batch.to(device)
        loss = (model(batch) * weights.to(device)).sum()  # warning repeated_transfer
        loss.backward()
        optimizer.step()
        total = loss.item()  # warning host_sync
        if loss > 1e9:  # warning host_sync
            break
        x[:, : batch.argmax()]  # warning host_sync
        x.repeat_interleave(repeats, dim=0)  # warning host_sync
        x.repeat_interleave(repeats, dim=0, output_size=2).repeat_interleave(2)[repeats]
        loss.detach().cpu()  # warning repeated_transfer
        if step % 4 == 0:
            print(f"{loss:.2f}")
        print("step", step, total)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        print("swallowed", error)
