"""What ``opscope run`` costs a step: outside the window, and inside it beside torch.profiler.

Each contender is a live process that runs a burst of steps when told to. They take turns, so a
change in the machine's speed reaches both, and each figure is the median ratio of paired bursts.
Steps run on one thread and never wait, so they are timed by the whole process's CPU clock.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import OPSCOPE
from benchmarks.results import show
from opscope.capture.options import MOST_STEP_TIMES
from opscope.model.run import read_run

BURST = 10  # One warm-up step, then a window.
UNCOUNTED_BURSTS = 3
WORKLOADS = {
    "mlp": "tiny MLP training",
    "transformer": "small transformer training",
    "inference": "tiny MLP inference",
}
PAIRS = {"mlp": 3, "transformer": 1, "inference": 3}
OPTIONS = {"shapes": [], "memory": ["--memory"], "stacks": ["--stacks"]}
EVERY_BURST = ["--wait", "0", "--warmup", "1", "--active", str(BURST - 1), "--repeat", "0"]


def make_step(workload):
    import torch
    from torch import nn

    torch.manual_seed(0)
    if workload == "transformer":
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
        model, batch = nn.TransformerEncoder(layer, 2), torch.randn(8, 32, 64)
    else:
        layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8)]
        model, batch = nn.Sequential(*layers), torch.randn(32, 64)
    if workload == "inference":
        return torch.no_grad()(lambda: model(batch))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def serve(workload, torch_options):
    """The contender: for each line on stdin, run a burst and print its median step time."""
    from torch import profiler

    step = make_step(workload)
    if hasattr(os, "sched_setaffinity"):  # Cores differ in speed, so both contenders get the same.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with ExitStack() as stack:
        after_step = tuple
        if torch_options in OPTIONS:
            running = profiler.profile(
                schedule=profiler.schedule(wait=0, warmup=1, active=BURST - 1),
                record_shapes=True,
                profile_memory=torch_options == "memory",
                with_stack=torch_options == "stacks",
            )
            after_step = stack.enter_context(running).step
        for _ in sys.stdin:
            times = []
            for _ in range(BURST):
                started = time.process_time_ns()
                step()
                after_step()
                times.append(time.process_time_ns() - started)
            # The first and last steps hold the window's start and its save.
            print(statistics.median(times[1:-1]), flush=True)


def burst(process):
    process.stdin.write("\n")
    process.stdin.flush()
    return float(process.stdout.readline())


def paired_ratios(workload, flags, torch_options, rounds):
    """Our step time over the peer's, for each pair of bursts after the first few.

    Returns:
        The ratios, and how many of them are of bursts whose steps opscope timed.
    """
    contender = ["-m", "benchmarks.capture", workload]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        ours, peer = (
            stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
                )
            )
            for command in (
                [*OPSCOPE, "run", "--out", Path(scratch, "run"), *flags, *contender, "plain"],
                [sys.executable, *contender, torch_options],
            )
        )
        for _ in range(UNCOUNTED_BURSTS):
            burst(ours), burst(peer)
        time.sleep(1)  # The launcher prints its report now.
        ratios = []
        for number in range(rounds):
            order = (ours, peer) if number % 2 else (peer, ours)
            times = {process: burst(process) for process in order}
            ratios.append(times[ours] / times[peer])
        ours.communicate()
        (record,) = read_run(Path(scratch, "run")).processes
    return ratios, math.ceil(record.step_count / BURST) - UNCOUNTED_BURSTS


def percent(ratios):
    return 100 * (statistics.median(ratios) - 1)


def outside_the_window(workload):
    early = MOST_STEP_TIMES // BURST - UNCOUNTED_BURSTS
    # Two processes of one program differ by a percent or so, from their memory layout alone.
    pairs = [paired_ratios(workload, [], "plain", early + 60) for _ in range(PAIRS[workload])]
    timed = statistics.median(percent(ratios[:count]) for ratios, count in pairs)
    later = statistics.median(percent(ratios[count:]) for ratios, count in pairs)
    share = statistics.mean(count / early for _, count in pairs)
    name = WORKLOADS[workload]
    first = share * timed + (1 - share) * later
    show(f"{name}, first {MOST_STEP_TIMES:,} steps: slower by", first, "%", at_most=2)
    show(f"  the {share:.0%} of them that are timed: slower by", timed, "%")
    show(f"{name}, later steps: slower by", later, "%", at_most=2)


def inside_the_window(workload):
    for name, flags in OPTIONS.items():
        rounds, target = (3, None) if name == "stacks" else (15, 10)
        slower = percent(paired_ratios(workload, [*EVERY_BURST, *flags], name, rounds)[0])
        show(f"{WORKLOADS[workload]}, {name}: slower by", slower, "%", at_most=target)


def main():
    print("Steps outside the window, against plain Python")
    for workload in WORKLOADS:
        outside_the_window(workload)
    print("Recorded steps, against torch.profiler with the same options")
    for workload in ("mlp", "transformer"):
        inside_the_window(workload)


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
