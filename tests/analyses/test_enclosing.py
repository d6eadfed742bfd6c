import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from opscope.analyses.enclosing import enclosing
from tests.support.traces import TraceBuilder

RANGES = st.tuples(st.integers(0, 60), st.integers(0, 40), st.integers(1, 2))


@given(st.lists(RANGES, min_size=1, max_size=30))
@example([(0, 110, 1), *((n, 100 - n, 1) for n in range(1, 50))])
def test_it_agrees_with_the_model(tmp_path_factory, ranges):
    built = TraceBuilder()
    for start, duration, thread in ranges:
        built.op("aten::mm", start, duration, tid=thread)
    host = built.load(tmp_path_factory.mktemp("trace")).host
    time = np.tile(np.arange(-1, 112) * 1000, 2)
    track = np.repeat(host.track[[0, -1]], len(time) // 2)
    assert enclosing(host, track, time).tolist() == host.innermost(track, time).tolist()
