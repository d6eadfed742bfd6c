"""The default device beside torch's, and a rehearsal beside the plain run."""

import contextlib
import statistics
import sys
import timeit
from pathlib import Path

from benchmarks.processes import OPSCOPE, race
from benchmarks.results import show

LANGUAGE_MODEL = Path(__file__).parents[1] / "tests" / "devices" / "scripts" / "language_model.py"
ROUNDS = 41


def rehearsal() -> None:
    print("opscope check --device xpu over the plain run: distilgpt2, 5 steps and 3 tokens")
    script = [LANGUAGE_MODEL, 5, 64]
    commands = {
        "plain": [sys.executable, *script],
        "check": [*OPSCOPE, "check", "--device", "xpu", *script],
    }
    costs = race(commands, rounds=3)
    show("plain run", costs["plain"].seconds, " s")
    show("check", costs["check"].seconds / costs["plain"].seconds, at_most=1.5)


def default_device() -> None:
    import torch

    import opscope

    torch.set_num_threads(1)
    x = torch.ones(8)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    tokens = torch.ones(2, 8, 32)
    # Each call, how often to make it in one sample, and its target.
    calls = {
        "x + x": (lambda: x + x, 2000, 1.05),
        "x.shape": (lambda: x.shape, 20000, 1.05),
        "torch.relu(x)": (lambda: torch.relu(x), 2000, 1.05),
        "an encoder layer": (lambda: layer(tokens), 30, 1.05),
        "torch.empty(8), a factory": (lambda: torch.empty(8), 2000, None),
    }
    defaults = {
        "none": contextlib.nullcontext,
        "opscope": lambda: opscope.default_device("cpu"),
        "torch": lambda: torch.device("cpu"),
    }
    print("Time of a call under a default device, over its time without one")
    for name, (call, number, target) in calls.items():
        seconds = {which: [] for which in defaults}
        for _ in range(ROUNDS):
            for which, default in defaults.items():
                with default(), torch.no_grad():
                    seconds[which].append(min(timeit.repeat(call, number=number, repeat=2)))
        for which in ("opscope", "torch"):
            pairs = zip(seconds[which], seconds["none"], strict=True)
            ratio = statistics.median(with_ / without for with_, without in pairs)
            show(f"{name}: {which}", ratio, at_most=target if which == "opscope" else None)


def main() -> None:
    # Processes first, while this one is still small.
    rehearsal()
    default_device()


if __name__ == "__main__":
    main()
