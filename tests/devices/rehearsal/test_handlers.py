import runpy
import sys
import textwrap

import pytest

from opscope.devices.rehearsal.handlers import handler_for

CASES = {
    "probe": ("try:\n ask()\nexcept RuntimeError:\n pass", "user"),
    "bare": ("try:\n ask()\nexcept:\n pass", "user"),
    "suppress": ("import contextlib\nwith contextlib.suppress(Exception):\n ask()", "user"),
    "helper": ("def works():\n ask()\ntry:\n works()\nexcept Exception:\n pass", "user"),
    "in a loop": ("for _ in [1]:\n try:\n  ask()\n except RuntimeError:\n  pass", "user"),
    "unguarded": ("ask()", None),
    "other class": ("try:\n ask()\nexcept KeyError:\n pass", None),
    "finally": ("try:\n ask()\nfinally:\n pass", None),
    "in the handler": ("try:\n 1/0\nexcept Exception:\n ask()", None),
    "raises again": ("try:\n ask()\nexcept RuntimeError:\n raise", None),
    "exits": ("try:\n ask()\nexcept RuntimeError:\n exit(1)", None),
    "training": ("try:\n ask() and loss.backward()\nexcept RuntimeError:\n pass", None),
    "program": ("def main():\n for _ in [1]:\n  ask()\ntry:\n main()\nexcept:\n pass", None),
}


def handler_in(path, source, must_move=False):
    found = []

    def ask():
        found.append(handler_for(sys._getframe(1), RuntimeError(), must_move=must_move))

    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    runpy.run_path(str(path), {"ask": ask})
    return found[0]


@pytest.mark.parametrize(("source", "expected"), CASES.values(), ids=CASES)
def test_only_a_small_try_that_recovers_counts(tmp_path, source, expected):
    assert handler_in(tmp_path / "script.py", source) == expected


def test_a_mix_counts_as_handled_only_by_a_retry(tmp_path):
    source = "try:\n ask()\nexcept RuntimeError:\n {}"
    assert handler_in(tmp_path / "a.py", source.format("pass"), must_move=True) is None
    assert handler_in(tmp_path / "b.py", source.format("x.cpu()"), must_move=True) == "user"


def test_a_library_that_probes(tmp_path):
    assert handler_in(tmp_path / "site-packages" / "lib.py", CASES["probe"][0]) == "library"
