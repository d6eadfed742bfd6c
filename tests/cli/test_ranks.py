import json
import os
import statistics
import subprocess
import sys
from decimal import Decimal

import pytest

import opscope as api
from opscope.cli.main import main
from tests.support.commands import opscope_json
from tests.support.runs import job, slow_rank, write_job

# In the slowed job, rank 1 goes on only once it has seen that rank 0 is ready to communicate.
WORKER = """
import os, sys, time, torch, torch.distributed as dist
from contextlib import nullcontext
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import profile, record_function, schedule
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
for name in ("balanced", "slowed"):
    save = lambda profiler: profiler.export_chrome_trace(f"{folder}/{name}/{rank}.json")
    plan = schedule(wait=0, warmup=2, active=6, repeat=1)
    with profile(schedule=plan, on_trace_ready=save, record_shapes=True) as profiler:
        for step in range(8):
            loss, ready = model(torch.ones(8, 64)).sum(), f"{folder}/ready{step}"
            if name == "slowed" and rank == 0:
                open(ready, "w").close()
            elif name == "slowed":
                with record_function("load"):
                    while not os.path.exists(ready):
                        time.sleep(0.01)
                    time.sleep(0.3)
            loss.backward()
            profiler.step()

def record(name, step):
    save = lambda profiler: profiler.export_chrome_trace(f"{folder}/{name}/{rank}.json")
    plan = schedule(wait=0, warmup=2, active=3, repeat=1)
    with profile(schedule=plan, on_trace_ready=save, record_shapes=True) as profiler:
        for _ in range(5):
            step()
            profiler.step()

optimizer = torch.optim.SGD(model.parameters(), 0.01)

def accumulate(context):
    for last in (False, False, True):
        with nullcontext() if last else context():
            time.sleep(0.02 * rank)
            model(torch.ones(8, 64)).sum().backward()
    optimizer.step()

record("accumulating", lambda: accumulate(nullcontext))
record("no_sync", lambda: accumulate(model.no_sync))

def pass_on(data=torch.ones(32, 64)):
    if rank == 0:
        sending = dist.isend(data * 2, 1)
        dist.recv(data, 1)
        sending.wait()
    else:
        dist.recv(data, 0)
        time.sleep(0.3)
        dist.send(data / 2, 0)

record("pipeline", pass_on)

layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
for layer in (*layers, layers):
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
layers[1].register_full_backward_pre_hook(lambda *_: time.sleep(0.2 * rank))
record("sharded", lambda: layers(torch.ones(8, 64)).sum().backward())
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    for name in ("balanced", "slowed", "accumulating", "no_sync", "pipeline", "sharded"):
        (folder / name).mkdir()
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, str(folder)], env=loopback)
        for rank in "01"
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return folder


def waits(folder):
    """For each rank, how much longer each all-reduce took than on the quicker rank.

    gloo's thread closes its range after it has let the script go on. On a busy machine the
    profiler can stop first, and the last range then has no true length. Or the next all-reduce
    begins first, and the time that the two waits share counts once.
    """
    found = []
    for rank in "01":
        text = (folder / f"{rank}.json").read_text()
        events = json.loads(text, parse_float=Decimal)["traceEvents"]
        ranges = (event for event in events if event.get("name") == "gloo:all_reduce")
        found.append(sorted(ranges, key=lambda event: event["ts"]))
    waited, counted_until = ([], []), [0, 0]
    for pair in zip(*found, strict=True):
        if all(event["args"].get("finished", True) for event in pair):
            for rank, event in enumerate(pair):
                start = max(event["ts"], counted_until[rank])
                end = event["ts"] + event["dur"] - min(each["dur"] for each in pair)
                counted_until[rank] = max(start, end)
                waited[rank].append(float(counted_until[rank] - start))
    return waited


def test_a_real_slowed_rank_is_named_with_what_it_did(gloo):
    report = opscope_json("ranks", gloo / "slowed", "--jobs", 2)
    assert report["totals"]["straggler"] == 1
    early, late = map(statistics.mean, waits(gloo / "slowed"))
    assert report["totals"]["late_per_step_us"] == pytest.approx(early - late)
    assert report["tables"]["straggler"][0]["name"] == "load"
    [collective] = report["tables"]["collectives"]
    assert (collective["name"], collective["calls"]) == ("all_reduce", 6)
    assert collective["size_bytes"] == 6 * (64 * 64 + 64) * 4
    assert report == api.ranks(gloo / "slowed").to_dict()


def test_the_waiting_in_a_real_job_is_what_its_events_show(gloo):
    found = api.ranks(gloo / "balanced").tables["ranks"].values["wait_us"]
    assert found == pytest.approx(list(map(sum, waits(gloo / "balanced"))), abs=0.01)


def test_shifting_a_real_ranks_clock_changes_nothing(gloo, tmp_path):
    document = json.loads((gloo / "slowed" / "1.json").read_text())
    document["baseTimeNanoseconds"] -= 3600 * 10**9
    (tmp_path / "1.json").write_text(json.dumps(document))
    shifted = api.ranks([gloo / "slowed" / "0.json", tmp_path / "1.json"]).to_dict()
    expected = api.ranks(gloo / "slowed").to_dict()
    assert (shifted["totals"], shifted["tables"]) == (expected["totals"], expected["tables"])


def findings(path):
    return {finding.code: finding for finding in api.summary(path).findings}


def test_accumulation_without_no_sync_is_named(gloo):
    found = findings(gloo / "accumulating" / "0.json")
    assert "3 times for one update" in found["missing_no_sync"].message
    assert (
        found["missing_no_sync"].at_stake_us
        < api.ranks(gloo / "accumulating").tables["ranks"].values["exposed_us"][0]
    )
    assert "missing_no_sync" not in findings(gloo / "no_sync" / "0.json")


def test_the_slow_stage_of_a_real_pipeline_is_named(gloo):
    report = api.ranks(gloo / "pipeline")
    assert (report.totals["straggler"], report.totals["slow_stage"]) == (1, 1)
    [row] = report.tables["collectives"].rows
    assert (row["calls"], row["size_bytes"]) == (12, 12 * 32 * 64 * 4)
    assert row["wait_us"] > row["transfer_us"]


def test_summary_and_ranks_agree_on_the_waits_inside_fsdps_backward_hooks(gloo):
    [row, _] = api.ranks(gloo / "sharded").tables["ranks"].rows
    assert row["exposed_us"] > 0.9 * 3 * 200_000
    waits = findings(gloo / "sharded" / "0.json")["collective_waits"]
    assert waits.at_stake_us == pytest.approx(row["exposed_us"], rel=0.05)


@pytest.mark.parametrize("format", ["text", "markdown", "rst", "html"])
def test_every_format_names_the_straggler(tmp_path, capsys, format):
    write_job(tmp_path, job(slow_rank(2)))
    assert main(["ranks", str(tmp_path), "--jobs", "1", "--step", "1-4", "--format", format]) == 0
    assert "The others wait for rank 2" in capsys.readouterr().out


@pytest.mark.parametrize("address", ["", " ", ":8786", "tcp://", "inproc://a:1", "absent.json"])
def test_what_is_no_schedulers_address_never_reaches_dask(monkeypatch, capsys, address):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["ranks", "folder", "--cluster", address]) == 2
    assert "scheduler" in capsys.readouterr().err
