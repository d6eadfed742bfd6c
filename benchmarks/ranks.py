"""``opscope ranks`` on generated jobs of up to 1,024 ranks: time should be linear, memory flat."""

import gzip
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.processes import OPSCOPE
from benchmarks.results import show

SIZES = (256, 1024)
STRAGGLER = 137
STEPS, BUCKETS, KERNELS_PER_BUCKET = 5, 8, 40
JOBS = 2
ROUNDS = 2
_BUCKET_US, _LATE_US, _TRANSFER_US = 3000, 900, 200


def main() -> None:
    """Generate the largest job once; the smaller one is its first ranks."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = {size: Path(scratch, str(size)) for size in SIZES}
        for folder in folders.values():
            folder.mkdir()
        for rank in range(max(SIZES)):
            events = _events(rank)
            text = ",\n".join(events)
            for size, folder in folders.items():
                if rank < size:
                    _write(folder / f"rank{rank}.json.gz", rank, size, text)
        print(f"Generated ranks of {len(events):,} events each, read by {JOBS} processes")
        costs = {size: [] for size in SIZES}
        for _ in range(ROUNDS):
            for size, folder in folders.items():
                costs[size].append(_measure(folder, Path(scratch, "report.json")))

    seconds = {size: min(cost[0] for cost in costs[size]) for size in SIZES}
    small, large = SIZES
    for size in SIZES:
        show(f"{size:,} ranks", seconds[size], " s")
    per_rank = (seconds[large] / large) / (seconds[small] / small)
    show(f"time per rank at {large:,} ranks over that at {small}", per_rank, at_most=1.2)
    for size in SIZES:
        peak = max(cost[1] for cost in costs[size])
        show(f"peak memory of all processes together, {size:,} ranks", peak, " MB", at_most=1000)


def _events(rank: int) -> list[str]:
    """Backward kernels and an all-reduce for each gradient bucket, on a clock of the rank's own."""
    jitter = random.Random(rank)
    now, events = 1_000_000 + jitter.randrange(10**9), []

    def span(category, name, start, duration, pid=10, tid=10, args=""):
        events.append(
            f'{{"ph":"X","cat":"{category}","name":"{name}","pid":{pid},"tid":{tid},'
            f'"ts":{start},"dur":{duration},"args":{{{args}}}}}'
        )

    def launch(operator, kernel, start, duration, stream, args=""):
        link = f'"correlation":{len(events) + 1}'
        span("cpu_op", operator, start - 8, 6)
        span("cuda_runtime", "cudaLaunchKernel", start - 6, 2, args=link)
        span("kernel", kernel, start, duration, 0, stream, link + args)

    sizes = ',"Collective name":"allreduce","In msg nelems":6553600,"dtype":"Float"'
    for step in range(STEPS):
        began = now
        for _ in range(BUCKETS):
            work = _BUCKET_US + (_LATE_US if rank == STRAGGLER else jitter.randrange(80))
            each = work // KERNELS_PER_BUCKET
            for number in range(KERNELS_PER_BUCKET):
                start = now + 10 + number * each
                launch(f"aten::op{number}", f"kernel{number}", start, each - 10, 7)
            arrival, now = now + 10 + work, now + 10 + _BUCKET_US + _LATE_US + _TRANSFER_US
            launch("c10d::allreduce_", "ncclDevKernel_AllReduce", arrival, now - arrival, 20, sizes)
        span("user_annotation", f"ProfilerStep#{step}", began, now - began)
    return events


def _write(path: Path, rank: int, size: int, events: str) -> None:
    header = json.dumps({"backend": "nccl", "rank": rank, "world_size": size})
    text = f'{{"distributedInfo":{header},"traceEvents":[\n{events}\n]}}'
    path.write_bytes(gzip.compress(text.encode(), compresslevel=1))


def _measure(folder: Path, output: Path) -> tuple[float, float]:
    """Seconds, and the most megabytes that the command and its pool held at one time."""
    command = [*OPSCOPE, "ranks", folder, "--jobs", JOBS, "--no-cache", "-o", output]
    peak, started = 0, time.perf_counter()
    with subprocess.Popen(list(map(str, command))) as process:
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            try:
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                pass
            time.sleep(0.05)
    seconds = time.perf_counter() - started
    if process.returncode or json.loads(output.read_text())["totals"]["straggler"] != STRAGGLER:
        raise RuntimeError(f"{command} did not name rank {STRAGGLER}")
    return seconds, peak / 1e6


if __name__ == "__main__":
    main()
