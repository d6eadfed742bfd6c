"""Small constructed traces whose right answers are plain to see. Times are microseconds."""

import itertools
import json

from opscope.readers.load import load

PID = 100


class TraceBuilder:
    def __init__(self, **header):
        self.header = header
        self.events = []
        self._correlations = itertools.count(1000)

    def span(self, category, name, ts, dur, *, pid=PID, tid=PID, args=None):
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events.append({**event, "ts": ts, "dur": dur, "args": args or {}})
        return self

    def op(self, name, ts, dur, **where):
        return self.span("cpu_op", name, ts, dur, **where)

    def label(self, name, ts, dur, **where):
        return self.span("user_annotation", name, ts, dur, **where)

    def step(self, number, ts, dur):
        return self.label(f"ProfilerStep#{number}", ts, dur)

    def frame(self, name, ts, dur, **where):
        return self.span("python_function", name, ts, dur, **where)

    def runtime(self, name, ts, dur, **where):
        return self.span("cuda_runtime", name, ts, dur, **where)

    def kernel(self, name, ts, dur, *, launched=None, category="kernel", **options):
        """Device work, with a 1 us runtime call at ``launched`` if that is given."""
        link = {"correlation": next(self._correlations)}
        if launched is not None:
            usual = "cudaLaunchKernel" if category == "kernel" else "cudaMemcpyAsync"
            call = options.get("call", usual)
            self.runtime(call, launched, 1, tid=options.get("tid", PID), args=link)
        where = {"pid": options.get("device", 0), "tid": options.get("stream", 7)}
        return self.span(category, name, ts, dur, **where, args={**link, **options.get("args", {})})

    def memory(self, ts, size, *, address=0, device=None, total=None, name="[memory]", tid=PID):
        """An allocation or a free, on the CPU or on CUDA device number ``device``."""
        args = {"Bytes": size, "Addr": address, "Device Type": 0, "Device Id": -1}
        if device is not None:
            args |= {"Device Type": 1, "Device Id": device}
        if total is not None:
            args |= {"Total Allocated": total, "Total Reserved": total}
        event = {"ph": "i", "cat": "cpu_instant_event", "name": name, "pid": PID, "tid": tid}
        self.events.append({**event, "ts": ts, "args": args})
        return self

    def window(self, ts, dur):
        """The profiler's own record of when it ran."""
        return self.span("Trace", "PyTorch Profiler (0)", ts, dur, pid="Spans", tid="Profiler")

    def document(self):
        return {"schemaVersion": 1, **self.header, "traceEvents": self.events}

    def write(self, path):
        path.write_text(json.dumps(self.document()))
        return path

    def load(self, folder):
        return load(self.write(folder / "trace.json"))


def by_name(report, table="ops", key="name"):
    return {row[key]: row for row in report.tables[table].rows}


def codes(report_or_trace):
    return [warning.code for warning in report_or_trace.warnings]
