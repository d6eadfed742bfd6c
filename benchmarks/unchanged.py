"""How often real runs of one unchanged script, three a side, pass ``diff --fail-over 5``.

Every trial has six fresh runs of its own, the base's before the new side's, as in CI. This needs
a quiet machine, and is not part of ``make bench``.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.processes import OPSCOPE
from benchmarks.results import show

RUNS_A_SIDE = 3
SCRIPT = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(384, 384), nn.ReLU())])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
inputs = torch.randn(128, 384)
for _ in range(40):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
"""


def main() -> None:
    """Print each trial's verdict, then the share that passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10, help="comparisons to make")
    trials = parser.parse_args().trials
    print(f"One unchanged script, {RUNS_A_SIDE} runs a side")
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(scratch, "train.py")
        script.write_text(SCRIPT)
        passed = sum(_trial(script, Path(scratch, str(number))) for number in range(trials))
    show("trials that passed --fail-over 5", 100 * passed / trials, "%", at_least=90)


def _trial(script: Path, folder: Path) -> bool:
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
    for side in ("base", "new"):
        for run in range(RUNS_A_SIDE):
            command = [*OPSCOPE, "run", "--out", str(folder / side / str(run)), str(script)]
            subprocess.run(command, env=one_thread, capture_output=True, check=True)
    command = [*OPSCOPE, "diff", str(folder / "base"), str(folder / "new"), "--fail-over", "5"]
    done = subprocess.run([*command, "--format", "json"], capture_output=True, text=True)
    if done.returncode not in (0, 1) or not done.stdout:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    totals = json.loads(done.stdout)["totals"]
    print(f"  {totals['verdict']:<13} {totals['reason']}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    main()
