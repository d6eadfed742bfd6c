"""A seeded mutation fuzzer for the reader and the analyses.

Run it for longer with ``python -m tests.support.fuzz SECONDS [FIRST_SEED]``.
"""

import gzip
import json
import random
import re
import sys
import time
import traceback
import warnings

import opscope
from tests.support.samples import CASES, read, sample

ANALYSES = ("ops", "summary", "modules", "lines", "memory", "idle", "flops")
TOKENS = [
    *(bytes([byte]) for byte in b'"\\{}[],:.-e \n\0\xff'),
    *b"null true false nan -inf 1e999 -1 0 9223372036854775807 -9223372036854775808".split(),
    *b'18446744073709551615 3999999999999999.999 -3999999999999999 [] {} "" [[[]]] 0,5'.split(),
    *b'"B" "E" "M" "i" "s" "f" "kernel" "cpu_op" "Trace" "python_function" "fwdbwd"'.split(),
    *b'"[memory]" "[OutOfMemory]" "ProfilerStep#1" "aten::convolution" "ncclKernel_x"'.split(),
    b'"opscope::module a.b"', b'"opscope::line a.py:1"', b'"Record Window End"', b"\\ud800",
    b'"Ascend Hardware"', b'"async_npu"', b'"gloo:all_reduce"', b'"cuda_sync"', b"9" * 5000,
]  # fmt: skip
VALUE = re.compile(rb'(?<=: )(?:"[^"]*"|[-\d.]+|\[[^{}"]*\])')
SEEDS = [
    json.dumps(sample(steps=2).document(), indent=1).encode(),
    json.dumps(sample(steps=2).events).encode(),
    *(path.read_bytes() for path in sorted(CASES.glob("*_*.json")) if path.stat().st_size),
]


def mutated(rng, seeds=SEEDS):
    content = rng.choice(seeds)
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        at = rng.randrange(len(content) + 1)
        stop, move = at + rng.choice([0, 1, 8, 200]), rng.random()
        if move < 0.6 and (value := VALUE.search(content, at)):
            at, stop = value.span()
            inserted = rng.choice([*TOKENS, *VALUE.findall(content)[:200]])
        elif move < 0.85:
            inserted = rng.choice([b"", *TOKENS])
        else:
            donor = rng.choice(seeds)
            inserted = donor[(start := rng.randrange(len(donor))) : start + rng.randrange(600)]
        content = content[:at] + inserted + content[stop:]
    if rng.random() < 0.05:
        packed = bytearray(gzip.compress(content, mtime=0))
        packed[rng.randrange(len(packed))] ^= rng.randrange(256)
        content = bytes(packed)
    return content


def check(content, batch_bytes=1 << 18, analyses=ANALYSES):
    """Whether it opened. Anything but a clear error or a sound report raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            trace = read(content, batch_bytes=batch_bytes)
        except opscope.OpscopeError:
            return False
        assert (trace.host.self_time >= 0).all()
        assert all((table.duration >= 0).all() for table in trace.span_tables().values())
        for by in ("shape", "stack"):
            opscope.ops(trace, by=by)
        for name in analyses:
            report = getattr(opscope, name)(trace)
            json.dumps(report.to_dict(), allow_nan=False)
            report.render(width=80)
    return True


def try_seed(seed, seeds=SEEDS):
    rng = random.Random(seed)
    return check(mutated(rng, seeds), rng.choice([64, 1 << 18]), [rng.choice(ANALYSES)])


def main(seconds, seed=0, seeds=SEEDS):
    deadline, first, slowest, places = time.monotonic() + seconds, seed, (0, 0), set()
    while time.monotonic() < deadline:
        began = time.process_time()
        try:
            try_seed(seed, seeds)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            if place not in places:
                places.add(place)
                print(f"seed {seed}:", traceback.format_exc(-3), flush=True)
        slowest = max(slowest, (time.process_time() - began, seed))
        seed += 1
    print(
        f"{seed - first} inputs, {len(places)} faults; worst {slowest[0]:.2f} s, seed {slowest[1]}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
