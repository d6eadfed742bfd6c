"""Taking opscope's own Python calls and threads out of a trace, so that no viewer shows them."""

import re

from opscope.torch_support.hidden_threads import HIDDEN_THREADS

_CALL = re.compile(
    rb'\n  \{\n    "ph": "X",\s+"cat": "python_function",\s+"name": "(?P<name>.*)",\n'
    rb'(?:.*\n){1,12}?.*"Python parent id": (?P<parent>\w+),\s*"Python id": (?P<id>\d+)'
    rb"(?:.*\n)+?  \},"
)
_THREAD_RECORD = re.compile(
    rb'\n  \{\n    "ph": "M",\s+"name": "thread_\w+",[^{}]*"tid": (?P<tid>\d+),'
    rb"[^{}]*\{[^{}]*\}\s*\},"
)
_OURS = re.compile(rb"(?:^|/)opscope/(capture(?!/demo/)|torch_support|devices|model)/.*\): (.*)")
#: These call on into the script's own work. Everything under our other functions is ours too.
_WRAPPERS = {
    b"_watched_call",
    b"labelled_call",
    b"run_backward",
    b"swap_tensors",
    b"replay",
    b"<lambda>",
}
_WRAPPERS_OWN_CALLS = re.compile(rb"^<built-in|\): is_compiling$")


class OwnFrames:
    """Follows the calls of one trace, in which Kineto writes each after its caller."""

    def __init__(self) -> None:
        self._dropped: set[bytes] = set()
        #: For each wrapper that was taken out: its caller, and whether it records or retargets.
        self._wrappers: dict[bytes, tuple[bytes, bool]] = {}

    def remove(self, chunk: bytes) -> bytes:
        """The next stretch of whole events, without ours."""
        return _THREAD_RECORD.sub(_unless_hidden, _CALL.sub(self._kept, chunk))

    def _kept(self, call: re.Match[bytes]) -> bytes:
        name, parent, number = call["name"], call["parent"], call["id"]
        caller, under_recorder = self._wrappers.get(parent, (parent, False))
        ours = _OURS.search(name)
        if parent in self._dropped or (under_recorder and _WRAPPERS_OWN_CALLS.search(name)):
            self._dropped.add(number)
        elif ours and (ours[1] == b"devices" or ours[2] in _WRAPPERS):
            self._wrappers[number] = caller, ours[1] == b"capture"
        elif ours:
            self._dropped.add(number)
        else:
            return call[0].replace(b'parent id": ' + parent, b'parent id": ' + caller)
        return b""


def _unless_hidden(record: re.Match[bytes]) -> bytes:
    return b"" if int(record["tid"]) in HIDDEN_THREADS else record[0]
