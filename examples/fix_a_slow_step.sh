#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"
rm -rf opscope-runs/fix_a_slow_step

# %% [markdown]
# # Fix a slow step, and prove it
#
# This training loop is several times slower than it needs to be.
#
# ```{literalinclude} scripts/slow_step.py
# :linenos:
# ```
#
# ## Profile it

# %%
runs=opscope-runs/fix_a_slow_step
opscope run --out $runs/before/1 scripts/slow_step.py

# %% [markdown]
# The model is a small part of the step. The rest is thousands of calls to tiny operators.
#
# ## Find the line
#
# `--stacks` records the line behind each operator.

# %%
opscope run --stacks --out $runs/lines -o $runs/summary.txt scripts/slow_step.py
opscope lines $runs/lines --limit 3

# %% [markdown]
# ## Fix it
#
# Work on the whole batch at once.
#
# ```{literalinclude} scripts/fast_step.py
# :pyobject: standardize
# ```
#
# ## Prove it
#
# Runs differ more than the steps of one run do, so record three of each, taking turns.

# %%
record() { opscope run --out "$runs/$1" "scripts/$2" 2>>$runs/log.txt; }
record after/1 fast_step.py
for n in 2 3; do
  record before/$n slow_step.py
  record after/$n fast_step.py
done

opscope diff $runs/before $runs/after --limit 4

# %% [markdown]
# ## Keep it fixed
#
# In CI, `--fail-over` gives exit status 1 for a slowdown that is both significant and larger than a
# percentage. Here it catches the change being undone.

# %%
status=0
opscope diff $runs/after $runs/before --fail-over 10 -o $runs/diff.md || status=$?
test $status = 1

# %% [markdown]
# [Comparing runs](/comparing.md) says how the verdict is reached.
