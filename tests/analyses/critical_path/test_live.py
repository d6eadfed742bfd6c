"""Real gloo jobs. Their sleeps are long, so that a busy machine changes no answer."""

import os
import subprocess
import sys

import pytest

import opscope

NAMES = ["ddp", "pipe", "overlap"]
JOB = """
import sys, time, torch, torch.distributed as dist
from torch.profiler import profile, record_function, schedule
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
model, row = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)), torch.ones(4, 8)

def pause(label, seconds):
    with record_function(label):
        time.sleep(seconds)

def ddp():
    pause(*(("slow", 0.5) if rank else ("quick", 0.2)))
    model(row).sum().backward()

def pipe():
    if rank:
        dist.recv(row, 0), pause("slow", 0.5), dist.send(row, 0)
    else:
        dist.send(row, 1), pause("quick", 0.2), dist.recv(row, 1)

def overlap():
    if rank:
        pause("slow", 0.5), dist.all_reduce(row)
    else:
        work = dist.all_reduce(row, async_op=True)
        pause("quick", 0.2), work.wait()
    row.zero_()

for step in (ddp, pipe, overlap):
    save = lambda profiler: profiler.export_chrome_trace(f"{folder}/{step.__name__}/{rank}.json")
    with profile(schedule=schedule(wait=0, warmup=2, active=3), on_trace_ready=save) as profiler:
        for _ in range(5):
            step()
            profiler.step()
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    for name in NAMES:
        (folder / name).mkdir()
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, "-c", JOB, str(rank), str(folder)] for rank in range(2))
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_only_the_rank_that_others_wait_for_gains_and_only_until_it_is_not(jobs, name):
    def gain(**faster):
        totals = opscope.critical_path(jobs / name, faster=faster).totals
        return (totals["path_us"] - totals["predicted_us"]) / 3e6

    report = opscope.critical_path(jobs / name)
    assert report.tables["path"].rows[0]["name"] == "slow"
    assert report.tables["ranks"].rows[0]["rank"] == 1
    assert gain(quick=2) < 0.05
    assert gain(slow=100) == pytest.approx(0.3, abs=0.08)
