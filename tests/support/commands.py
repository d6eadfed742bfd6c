import json
import os
import subprocess
import sys


def opscope(*arguments, env=None, **options):
    """Run the real command in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "opscope", *map(str, arguments)],
        env={**os.environ, **(env or {})},
        **{"capture_output": True, "encoding": "utf-8", "timeout": 300, **options},
    )


def opscope_json(*arguments, **options):
    """The JSON report of a command that must succeed."""
    done = opscope(*arguments, "--format", "json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
