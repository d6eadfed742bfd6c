import gzip
import json
import sys

import pytest

from opscope import OpscopeError
from tests.support.commands import opscope
from tests.support.samples import read, sample

START = b'{"traceEvents": [{"ph": "X", "ts": 1, "dur": 1, "name": "a", "args": {"x": '
GIGABYTE_OF = {fill: gzip.compress(fill * (1 << 24)) * 64 for fill in (b" ", b"a", b"[")}


def cap_memory_and_time():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.mark.skipif(sys.platform != "linux", reason="caps a process with setrlimit")
@pytest.mark.parametrize(
    ("start", "fill", "variable"),
    [
        (b"", b" ", "OPSCOPE_MAX_EVENT_BYTES"),
        (b'{"note": "', b"a", "OPSCOPE_MAX_EVENT_BYTES"),
        (b'{"traceEvents": [', b" ", "OPSCOPE_MAX_EVENT_BYTES"),
        (START + b'"', b"a", "OPSCOPE_MAX_EVENT_BYTES"),
        (START, b"[", "OPSCOPE_MAX_DEPTH"),
    ],
)
def test_a_bomb_is_refused_under_a_cap(tmp_path, start, fill, variable):
    path = tmp_path / "bomb.json.gz"
    path.write_bytes(gzip.compress(start) + GIGABYTE_OF[fill])
    done = opscope("ops", path, preexec_fn=cap_memory_and_time)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert variable in done.stderr


@pytest.mark.parametrize(
    ("variable", "content", "low", "high"),
    [
        ("OPSCOPE_MAX_TRACE_BYTES", json.dumps(sample().document()).encode(), 1000, 10**6),
        ("OPSCOPE_MAX_EVENT_BYTES", START + b'"' + b"a" * 50_000 + b'"}}]}', 20_000, 10**6),
        ("OPSCOPE_MAX_DEPTH", START + b"[" * 30_000 + b"]" * 30_000 + b"}}]}", 2000, 10**5),
    ],
    ids=["size", "event", "depth"],
)
def test_a_limit_can_be_raised(monkeypatch, variable, content, low, high):
    monkeypatch.setenv(variable, str(low))
    with pytest.raises(OpscopeError, match=variable):
        read(content)
    monkeypatch.setenv(variable, str(high))
    trace = read(content)
    assert (len(trace.host) > 0, trace.warnings) == (True, [])


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("OPSCOPE_MAX_EVENT_BYTES", "lots")
    with pytest.raises(OpscopeError, match="whole number"):
        read(b"[]")
