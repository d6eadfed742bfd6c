"""What ``opscope run`` costs a step: outside the window, and inside it beside torch.profiler.

Each contender is a live process that runs a burst of steps when told to. They take turns, so a
change in the machine's speed reaches both, and each figure is the median ratio of paired bursts.
Steps run on one thread and never wait, so they are timed by the whole process's CPU clock.
"""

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

BURST = 10  # One warm-up step, then a window.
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
    """Our step time over the peer's, for each pair of bursts after the first three."""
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
                    env={**os.environ, "OMP_NUM_THREADS": "1"},
                )
            )
            for command in (
                [*OPSCOPE, "run", "--out", Path(scratch, "run"), *flags, *contender, "plain"],
                [sys.executable, *contender, torch_options],
            )
        )
        for _ in range(3):
            burst(ours), burst(peer)
        time.sleep(1)  # The launcher prints its report now.
        ratios = []
        for number in range(rounds):
            order = (ours, peer) if number % 2 else (peer, ours)
            times = {process: burst(process) for process in order}
            ratios.append(times[ours] / times[peer])
    return ratios


def percent(ratios):
    return 100 * (statistics.median(ratios) - 1)


def outside_the_window(workload):
    timed = MOST_STEP_TIMES // BURST - 3
    # Two processes of one program differ by a percent or so, from their memory layout alone.
    pairs = [paired_ratios(workload, [], "plain", timed + 60) for _ in range(PAIRS[workload])]
    for phase, bursts in (("while timed", slice(timed)), ("afterwards", slice(timed + 1, None))):
        slower = statistics.median(percent(ratios[bursts]) for ratios in pairs)
        show(f"{WORKLOADS[workload]}, {phase}: slower by", slower, "%", at_most=2)


def inside_the_window(workload):
    for name, flags in OPTIONS.items():
        rounds, target = (3, None) if name == "stacks" else (9, 10)
        slower = percent(paired_ratios(workload, [*EVERY_BURST, *flags], name, rounds))
        show(f"{WORKLOADS[workload]}, {name}: slower by", slower, "%", at_most=target)


def main():
    print(f"Steps outside the window, against plain Python; {MOST_STEP_TIMES:,} are timed")
    for workload in WORKLOADS:
        outside_the_window(workload)
    print("Recorded steps, against torch.profiler with the same options")
    for workload in ("mlp", "transformer"):
        inside_the_window(workload)


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
