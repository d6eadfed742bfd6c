"""File to operator table, beside torch, HolisticTraceAnalysis and json.load. Nothing is cached."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import workloads
from benchmarks.processes import OPSCOPE, race
from benchmarks.results import show

HTA_TRACE = workloads.CORPUS / "cuda-v100-async-cpu-to-gpu.json.gz"
HTA_PROGRAM = (
    "import sys; from hta.trace_analysis import TraceAnalysis; "
    "print(TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)[1])"
)
JSON_PROGRAM = "import json, sys; json.load(open(sys.argv[1], 'rb'))"


def ops(path: Path) -> list:
    return [*OPSCOPE, "ops", "--no-cache", path]


def beside_torch() -> Path:
    print("A real million-event run, beside events() and key_averages() on that same run")
    path = workloads.FOLDER / "million.json.gz"
    torch = workloads.record(path, tabulate=True)
    ours = race({"ours": ops(path)}, rounds=3)["ours"]
    show("torch: events() and key_averages()", torch["table"], " s")
    show("torch: peak memory of the process", torch["peak_mb"], " MB")
    show("opscope ops, whole process", ours.seconds, " s")
    show("opscope ops, peak memory", ours.peak_mb, " MB", at_most=350)
    show("speed-up", torch["table"] / ours.seconds, at_least=25)
    both = (torch["stop"] + torch["table"]) / (torch["stop"] + torch["export"] + ours.seconds)
    show("speed-up with torch's stop on both sides and its export on ours", both)
    return path.with_suffix("")


def hta_python() -> Path:
    """HolisticTraceAnalysis gets an environment of its own, with a pandas of its time."""
    folder = workloads.FOLDER / "hta"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin" / "pip", "install", "--quiet"]
        # It declares JupyterLab too, which making a table does not need.
        needed = ["pandas<3", "plotly", "networkx", "pydot", "psutil", "pyyaml"]
        subprocess.run([*install, *needed], check=True)
        subprocess.run([*install, "--no-deps", "HolisticTraceAnalysis==0.5.0"], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def beside_hta() -> None:
    print(f"{HTA_TRACE.name} to a kernel table, beside HolisticTraceAnalysis 0.5.0")
    folder = workloads.FOLDER / "hta-input"
    folder.mkdir(exist_ok=True)
    shutil.copyfile(HTA_TRACE, folder / HTA_TRACE.name)
    costs = race({"hta": [hta_python(), "-c", HTA_PROGRAM, folder], "ours": ops(HTA_TRACE)})
    show("HolisticTraceAnalysis", costs["hta"].seconds, " s")
    show("opscope ops", costs["ours"].seconds, " s")
    show("speed-up", costs["hta"].seconds / costs["ours"].seconds, at_least=8)


def beside_json(paths: list[Path]) -> None:
    print("A finished table, beside json.load alone, on uncompressed files")
    for path in paths:
        parse = [sys.executable, "-c", JSON_PROGRAM, path]
        costs = race({"json": parse, "ours": ops(path)}, rounds=3)
        seconds = f"{costs['json'].seconds:.2f} s against {costs['ours'].seconds:.2f} s"
        what = f"{path.stem}, {path.stat().st_size / 1e6:.0f} MB: {seconds}"
        show(what, costs["json"].seconds / costs["ours"].seconds, at_least=1)


def main() -> None:
    million = beside_torch()
    plain = [workloads.generated_trace(220_000), million]
    if HTA_TRACE.exists():
        beside_hta()
        # The public traces are all under 50 MB, where start-up weighs more; this is the largest.
        plain.insert(0, workloads.FOLDER / HTA_TRACE.stem)
        plain[0].write_bytes(gzip.decompress(HTA_TRACE.read_bytes()))
    else:
        print("No public traces: set OPSCOPE_TRACE_CORPUS to compare with HolisticTraceAnalysis")
    beside_json(plain)


if __name__ == "__main__":
    main()
