"""Threads of opscope's own, which the script must not notice."""

import _thread
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: The system's numbers for the threads that we have started.
HIDDEN_THREADS: set[int] = set()


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that starts within this takes no signals, ever.

    A script may block a signal in order to wait for it. The system would then deliver it to any
    thread that has not, and so end the process.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_hidden_thread(work: Callable[..., None], *args: object) -> None:
    """This is no ``threading.Thread``, which the script would find in ``threading.enumerate``."""

    def run() -> None:
        HIDDEN_THREADS.add(_thread.get_native_id())
        work(*args)

    with signals_blocked():
        _thread.start_new_thread(run, ())
