"""A slow, obvious reading of a trace with json.loads, to hold the real reader against."""

import gzip
import json
from collections import defaultdict
from decimal import Decimal

OPERATORS = {"cpu_op", "Operator", "user_annotation"}
RUNTIME = {"cuda_runtime", "cuda_driver", "Runtime", "mtia_runtime"}
DEVICE = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset", "mtia_ccp_events"}


def ranges(path):
    """Every complete event, with `start` and `end` in nanoseconds."""
    document = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)
    events = document if isinstance(document, list) else document["traceEvents"]
    found = [event for event in events if event.get("ph") == "X"]
    for event in found:
        event["start"] = round(Decimal(event["ts"]) * 1000)
        event["end"] = event["start"] + round(Decimal(event["dur"]) * 1000)
    return found


def parents_by_stack(spans):
    """torch's algorithm, for (start, end) pairs that are sorted by start, longest first."""
    parents, stack = [], []
    for row, (start, end) in enumerate(spans):
        while stack and (start >= spans[stack[-1]][1] or end > spans[stack[-1]][1]):
            stack.pop()
        parents.append(stack[-1] if stack else -1)
        stack.append(row)
    return parents


def device_time_by_operator(events):
    """Nanoseconds by the name of the innermost operator around each launch."""
    threads = defaultdict(list)
    for event in events:
        if event.get("cat") in OPERATORS | RUNTIME:
            threads[event["pid"], str(event["tid"])].append(event)
    owners = {}
    for thread in threads.values():
        thread.sort(key=lambda e: (e["start"], -e["end"], e["cat"] in RUNTIME))
        parents = parents_by_stack([(e["start"], e["end"]) for e in thread])
        for row, event in enumerate(thread):
            if event["cat"] in RUNTIME:
                while row >= 0 and thread[row]["cat"] in RUNTIME:
                    row = parents[row]
                owners[event["args"].get("correlation")] = thread[row]["name"] if row >= 0 else None
    time = defaultdict(int)
    for event in events:
        if event.get("cat") in DEVICE and not event["name"].startswith("event_"):
            correlation = event["args"].get("correlation")
            owner = (correlation is not None and owners.get(correlation)) or "[no operator]"
            owner = "ProfilerStep*" if owner.startswith("ProfilerStep#") else owner
            time[owner] += event["end"] - event["start"]
    return time
