"""Which host row issued each piece of device work, and when."""

import numpy as np

from opscope.model.arrays import Integers, Rows, lookup
from opscope.model.trace import Trace


def issuers(trace: Trace, rows: Rows | slice = slice(None)) -> Rows:
    """For rows of ``trace.device``: the launch, or failing that the operator, or -1."""
    launch = trace.device.launch[rows]
    return np.where(launch >= 0, launch, trace.device.owner[rows])


def issue_times(trace: Trace) -> Integers:
    """When each row of ``trace.device`` was launched; where that is not known, when it began.

    Work that was still queued from before a window counts as launched just before that window.
    """
    device = trace.device
    linked = device.launch >= 0
    issued = np.where(linked, lookup(trace.host.start, device.launch), device.start)
    if linked.all() or not linked.any() or not trace.steps:
        return issued
    step_ends = np.array([step.end for step in trace.steps])
    for track in np.unique(device.track[~linked]).tolist():
        stream = device.rows_on(track)
        for window in trace.windows:
            first, stop = stream.start + np.searchsorted(device.start[stream], window)
            follower = first + int(linked[first:stop].argmax()) if stop > first else first
            if follower == first:
                continue
            # A stream runs its work in order, so what a first step's launch had to queue behind,
            # with no launch of its own, is older than the recording.
            queued = issued[follower] < device.start[follower - 1] + device.duration[follower - 1]
            steps_ended = np.searchsorted(step_ends, (window[0], issued[follower]), "right")
            if queued and steps_ended[0] == steps_ended[1]:
                issued[first:follower] = window[0] - 1
    return issued
