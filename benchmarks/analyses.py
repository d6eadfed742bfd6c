"""Each analysis against ``ops``, as whole commands on a million events."""

import gzip
import json
from pathlib import Path

from benchmarks.processes import OPSCOPE, race, run_once
from benchmarks.results import show
from benchmarks.workloads import FOLDER, million_event_trace

ANALYSES = ("modules", "lines", "memory", "idle", "flops", "summary")
STEPS = 50
LAYERS = 2200


def device_trace() -> Path:
    """A made-up launch-bound CUDA trace, in which every kernel follows a gap."""
    path = FOLDER / "million-device.json.gz"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with gzip.open(partial, "wt", compresslevel=1) as file:
            file.write('{"schemaVersion": 1, "traceEvents": [\n')
            for step in range(STEPS):
                file.write(",\n" * bool(step) + ",\n".join(map(json.dumps, _step(step))))
            file.write("\n]}")
        partial.rename(path)
    return path


def _span(category, name, ts, dur, pid=1000, tid=1000, args=None):
    event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
    return {**event, "ts": ts, "dur": dur, "args": args or {}}


def _step(step):
    length = 2 * LAYERS * 40 + 6000
    start = step * length
    loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
    yield _span("user_annotation", f"ProfilerStep#{step}", start, length)
    yield _span("user_annotation", loader, start, 5000)
    for call in range(2 * LAYERS):
        at, number = start + 5000 + call * 40, step * 2 * LAYERS + call + 1
        backward = call >= LAYERS
        tid = 1001 if backward else 1000
        layer = 2 * LAYERS - 1 - call if backward else call
        sequence = {"Sequence number": step * LAYERS + layer, "Fwd thread id": int(backward)}
        outer = "autograd::engine::evaluate_function: MmBackward0" if backward else "aten::linear"
        width = 64 + layer % 40
        shapes = {"Input Dims": [[128, width], [width, 256]], "Input type": ["float", "float"]}
        link = {"correlation": number}
        yield _span("cpu_op", outer, at, 32, tid=tid, args=sequence)
        yield _span("cpu_op", "aten::mm", at + 2, 28, tid=tid, args=shapes)
        yield _span("cuda_runtime", "cudaLaunchKernel", at + 10, 5, tid=tid, args=link)
        yield _span("kernel", f"gemm_{width}", at + 18, 8, pid=0, tid=7 + layer % 2, args=link)
        if call % 10 == 0:
            yield _span("cuda_runtime", "cudaStreamSynchronize", at + 16, 12, tid=tid)
        if call % 2 == 0:
            memory = {"Bytes": -4096 if backward else 4096, "Addr": 4096 * (call % LAYERS + 1)}
            memory |= {"Device Type": 1, "Device Id": 0}
            event = _span("cpu_instant_event", "[memory]", at + 4, 0, tid=tid, args=memory)
            yield {**event, "ph": "i"}


def main() -> None:
    traces = {"a real CPU trace": million_event_trace(), "a made-up device trace": device_trace()}
    for title, path in traces.items():
        for cached in (False, True):
            flags = [] if cached else ["--no-cache"]
            commands = {name: [*OPSCOPE, name, path, *flags] for name in ("ops", *ANALYSES)}
            if cached:
                run_once(commands["ops"])
            # Reading takes seconds and is the same in every command, so one round shows it.
            costs = race(commands, rounds=5 if cached else 1)
            base = costs.pop("ops")
            reading = "opened again from the cache" if cached else "read from the file"
            print(f"Analyses of {title}, {reading}")
            show("ops: time", base.seconds, " s")
            show("ops: peak memory", base.peak_mb, " MB")
            for name, cost in costs.items():
                show(f"{name}: time against ops", cost.seconds / base.seconds, at_most=2)
                show(f"{name}: peak memory against ops", cost.peak_mb / base.peak_mb, at_most=2)


if __name__ == "__main__":
    main()
