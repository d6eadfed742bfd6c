import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opscope.capture.options import Schedule, StepOn
from opscope.model.errors import UsageError

few = st.integers(0, 3)


@given(few, few, few, st.integers(1, 3), few, st.booleans())
def test_a_schedule_does_what_torchs_does(skip_first, wait, warmup, active, repeat, skip_wait):
    numbers = {"skip_first": skip_first, "wait": wait, "warmup": warmup, "active": active}
    ours = Schedule(**numbers, repeat=repeat, skip_first_wait=skip_wait)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = torch.profiler.schedule(**numbers, repeat=repeat, skip_first_wait=int(skip_wait))
    expected = [theirs(step).name for step in range(45)]
    assert [ours.action(step).name for step in range(45)] == expected
    assert ours.first_recorded == next(n for n, name in enumerate(expected) if "RECORD" in name)
    for step in range(35):
        assert ours.is_over(step) == (set(expected[step:]) == {"NONE"})


@pytest.mark.parametrize("text", ["optimiser", "backward:2", "call", "call:a b", "optimizer:0", ""])
def test_a_wrong_boundary_lists_the_right_ones(text):
    with pytest.raises(UsageError, match="forward:CLASS"):
        StepOn.parse(text)
