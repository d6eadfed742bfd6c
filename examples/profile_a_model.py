# %% [markdown]
# # Profile a model
#
# Record a model from Python, and ask where its time and memory go. `opscope.profile` takes the
# arguments of `torch.profiler.profile` and traces whichever device is in use, so nothing here names
# one. To profile a whole script without editing it, use [`opscope run`](/profiling.md).

# %%
from pathlib import Path

import torch
from torch import nn

import opscope

device = opscope.best_device()
model = nn.Sequential(
    nn.Conv2d(3, 32, kernel_size=3),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(32, 64, kernel_size=3),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
)
model, images = opscope.to((model, torch.randn(8, 3, 64, 64)), device)
model(images)  # The first call also loads and tunes kernels.
print("Profiling on", device)

# %% [markdown]
# ## Time
#
# `record_function` gives a stretch of your code a row of its own. Self time leaves out what an
# operator calls, and total time includes it. On an accelerator, kernels get a second table.

# %%
with opscope.profile(record_shapes=True) as prof, opscope.record_function("inference"):
    model(images)

averages = prof.key_averages()
print(averages.table(sort_by="cpu_time_total", row_limit=6))

convolutions = next(row for row in averages if row.key == "aten::conv2d")
assert convolutions.count == 2
assert device.type in ("cpu", "mps") or convolutions.device_time_total > 0

# %% [markdown]
# ## Shapes
#
# Group by input shapes to tell the two convolutions apart.

# %%
by_shape = prof.key_averages(group_by_input_shape=True)
for row in by_shape:
    if row.key == "aten::conv2d":
        print(row.cpu_time_total_str, row.input_shapes[:2])

# %% [markdown]
# ## Export the trace
#
# The file is an ordinary Kineto trace, which Perfetto opens. opscope reads it back on any machine,
# with or without torch, and can put every analysis on one offline page.

# %%
out = Path("opscope-runs/profile_a_model")
out.mkdir(parents=True, exist_ok=True)
prof.export_chrome_trace(out / "inference.json.gz")

trace = opscope.load(out / "inference.json.gz")
opscope.report(trace).save(out / "inference.html")

# %% [markdown]
# Here is {download}`that file <opscope-runs/profile_a_model/inference.html>`. The table below is
# `opscope.modules(trace)`, put here by the [Sphinx directive](/sphinx.md):
#
# ```{opscope} opscope-runs/profile_a_model/inference.json.gz
# :command: modules
# :table: modules
# ```
#
# ## Memory
#
# `profile_memory` records every allocation. An operator's self memory is what it allocated and did
# not free. `opscope.memory` says what was alive at the peak.

# %%
with opscope.profile(profile_memory=True) as prof:
    model(images)

self_memory = "self_cpu_memory_usage" if device.type == "cpu" else "self_device_memory_usage"
print(prof.key_averages().table(sort_by=self_memory, row_limit=4))

prof.export_chrome_trace(out / "memory.json.gz")
peaks = opscope.memory(opscope.load(out / "memory.json.gz")).tables["peaks"].rows
assert any(row["peak_bytes"] > images.nbytes for row in peaks)

# %% [markdown]
# ```{opscope} opscope-runs/profile_a_model/memory.json.gz
# :command: memory
# :table: live
# :columns: device, live_bytes, kind, op, module, line
# :limit: 5
# ```
#
# ## Stacks
#
# `with_stack` ties each operator to the line that ran it. It slows Python down, so read it for
# where the time goes, and take the times themselves from a recording without it.

# %%
with opscope.profile(with_stack=True) as prof:
    scores = model(images)
    loss = scores.logsumexp(dim=1).mean()
    loss.backward()

prof.export_chrome_trace(out / "stacks.json.gz")
lines = opscope.lines(opscope.load(out / "stacks.json.gz"))
print(lines.render(limit=4))
assert Path(lines.tables["lines"].rows[0]["file"]).name == "profile_a_model.py"

# %% [markdown]
# ## Long jobs
#
# A schedule records a few steps now and then. This one skips two steps, then twice waits for one,
# warms up for one and records two. Call `prof.step()` at the end of each.

# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
windows = []


def save_window(prof):
    windows.append(out / f"until_step_{prof.step_num}.json.gz")
    prof.export_chrome_trace(windows[-1])


schedule = opscope.schedule(skip_first=2, wait=1, warmup=1, active=2, repeat=2)
with opscope.profile(schedule=schedule, on_trace_ready=save_window) as prof:
    for _ in range(12):
        optimizer.zero_grad()
        model(images).logsumexp(dim=1).mean().backward()
        optimizer.step()
        prof.step()

summary = opscope.summary(opscope.load(windows))
print(summary.render(limit=5))
assert [row["step"] for row in summary.tables["steps"].rows] == [4, 5, 8, 9]
