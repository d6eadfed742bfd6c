"""DDP as tutorials write it, under torchrun or mp.spawn: two_ranks.py cuda|twin|portable [FILE]."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def train(rank, style, rendezvous):
    where = {"init_method": rendezvous, "rank": rank, "world_size": 2}
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    if style == "twin":
        device = "cpu"
        dist.init_process_group("gloo", **where)
        model = DistributedDataParallel(model)
    elif style == "cuda":
        device = rank
        torch.cuda.set_device(rank)  # set_device
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank), **where)  # nccl
        model = DistributedDataParallel(model.to(rank), device_ids=[rank], output_device=rank)
        dist.barrier(device_ids=[rank])
    else:
        torch.accelerator.set_device_index(rank)
        device = torch.device(rank)
        dist.init_process_group(dist.get_default_backend_for_device(device), **where)
        model = DistributedDataParallel(model.to(device), device_ids=[rank])
    data = torch.randn(32, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(data, 2, sampler=DistributedSampler(data), pin_memory=style != "twin"):
        optimizer.zero_grad()
        # With device_ids, DDP moves the batch itself.
        loss = (model(batch) - torch.ones(1, device=device)).pow(2).mean()
        loss.backward()
        optimizer.step()
    dist.all_reduce(total := loss.detach())
    if rank == 0:
        print(total.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]), sys.argv[1], "env://")
    else:
        arguments = (sys.argv[1], f"file://{sys.argv[2]}")
        torch.multiprocessing.spawn(train, arguments, nprocs=2)
