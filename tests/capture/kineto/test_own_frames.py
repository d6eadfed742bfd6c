import json

import pytest

from tests.support.commands import opscope
from tests.support.profiled_scripts import run_script

SCRIPT = """
import time, torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)
model = torch.nn.Sequential(Net(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if TRAINS else None
for _ in range(14):
    with torch.profiler.record_function("mine"):
        loss = model(torch.ones(2, 8, device=DEVICE)).sum()
    if optimizer:
        loss.backward()
        optimizer.step()
    time.sleep(0.03)  # Our threads wake in this time.
"""


@pytest.mark.parametrize(
    ("trains", "flags"),
    [(True, ["--memory", "--repeat", "2", "--wait", "0"]), (False, ["--device", "cpu"])],
    ids=["training", "retargeted inference"],
)
def test_no_frame_or_thread_of_ours_is_in_a_trace_or_an_export(tmp_path, trains, flags):
    settings = f"TRAINS, DEVICE = {trains}, {'cpu' if trains else 'cuda'!r}"
    run = run_script(tmp_path, settings, SCRIPT, flags=["--stacks", *flags])
    for trace in run.documents():
        calls = [event for event in trace["traceEvents"] if event.get("cat") == "python_function"]
        assert not [call["name"] for call in calls if "opscope/" in call["name"]]
        assert len({call["tid"] for call in calls}) == 1
        by_id = {call["args"]["Python id"]: call for call in calls}
        assert {call["args"]["Python parent id"] for call in calls} <= {None, *by_id}
        assert sum(call["name"].endswith("train.py(4): forward") for call in calls) == 5
        assert sum(call["name"] == "nn.Module: Net_0" for call in calls) == 5
        threads = [e for e in trace["traceEvents"] if e["name"] == "thread_name"]
        assert {event["tid"] for event in threads} == {calls[0]["tid"]}
    folded = opscope("export", run.folder, "--format", "folded", "-o", "/dev/stdout").stdout
    assert "forward" in folded
    assert "opscope" not in folded.replace(json.dumps(str(tmp_path))[1:-1], "")
