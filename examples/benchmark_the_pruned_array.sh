#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"
mkdir -p opscope-runs

# %% [markdown]
# # Benchmark the pruned array
#
# A pruned embedding table keeps only some of its rows, so each lookup first maps an index to its
# new row. This times that mapping with FBGEMM's arguments, on the best device present.

# %%
opscope devices

# %% [markdown]
# ## Time it
#
# The sizes here are small, so that it takes seconds. Leave them out for FBGEMM's own: 100 tables,
# 100,000 kept rows each, and batches of 2,048. `--device all` runs on each device in turn.
# Where FBGEMM is installed, it is timed alongside. It can win on requests as small as these, since
# its fixed cost is lower: the [figures](/benchmarks.md) are for full-sized ones.

# %%
sizes=(--num-tables 10 --num-embeddings 10000 --batch-size 512)
opscope bench pruned-array "${sizes[@]}"

# %% [markdown]
# ## Compare two back ends
#
# A result in JSON keeps its samples, the versions and the hardware, and `opscope diff` compares two
# of them. The default back end is Numba on a CPU and Triton on a GPU; plain torch runs anywhere.

# %%
opscope bench pruned-array "${sizes[@]}" --backend torch -o opscope-runs/plain.json
opscope bench pruned-array "${sizes[@]}" -o opscope-runs/default.json

# %% [markdown]
# This is `opscope diff opscope-runs/plain.json opscope-runs/default.json --table results`:
#
# ```{opscope} opscope-runs/plain.json opscope-runs/default.json
# :command: diff
# :table: results
# ```
#
# FBGEMM's code is the same on both sides, so any change in its row is the machine's noise.
#
# See [benchmarking](/benchmarking.md) for your own cases, and [pruned lookups](/pruning.md) for the
# operators.
