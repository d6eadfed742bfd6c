#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"

# %% [markdown]
# # Move a CUDA script to XPU
#
# This script names CUDA four times. None of the steps below needs a CUDA or an Intel GPU.
#
# ```{literalinclude} scripts/cuda_only.py
# :linenos:
# ```
#
# ## Run it as it is
#
# `--device` sends whatever the script asks of CUDA to another device, and lists each call that it
# redirected. `auto` is the best one present: XPU on a machine with an Intel GPU. Leave out
# `--no-profile` to profile it there too.

# %%
opscope run --device auto --no-profile scripts/cuda_only.py

# %% [markdown]
# ## Find what has to change
#
# `check` runs the script on the CPU as if an XPU were its only device. It carries on past each
# fault, so one run finds them all, and its exit status is 1 if there are errors.

# %%
status=0
opscope check --device xpu scripts/cuda_only.py || status=$?
test $status = 1

# %% [markdown]
# ## Change it, and check again
#
# ```{literalinclude} scripts/any_device.py
# :emphasize-lines: 6,7,9,10,18
# ```

# %%
opscope check --device xpu --steps all scripts/any_device.py

# %% [markdown]
# A rehearsal finds faults of placement. It cannot find a kernel that the device lacks, nor say how
# fast it will be: see [what it cannot see](/porting.md#what-it-cannot-see).
