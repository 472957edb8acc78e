"""A barrier that lets baseline processes import and compile concurrently, and then times them one at a time."""

import os
import subprocess
import sys
from pathlib import Path

BARRIER_VARIABLE = "KILN_BENCH_BARRIER"
READY_MESSAGE = "ready\n"


def wait_at_barrier() -> None:
    """Blocks until the parent calls `run_benchmark`. Does nothing unless a BaselineProcess started this script."""
    if BARRIER_VARIABLE in os.environ:
        print(READY_MESSAGE, end="", flush=True)
        if not sys.stdin.readline():
            sys.exit()


class BaselineProcess:
    """A baseline script in a subprocess, which runs until `wait_at_barrier` and blocks there."""

    def __init__(self, script: str, arguments: list[str]) -> None:
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={**os.environ, BARRIER_VARIABLE: "1"}
        )

    def wait_until_ready(self) -> None:
        if READY_MESSAGE not in (self.process.stdout or ()):
            sys.exit(f"baseline process exited before the barrier: {self.process.args!r}")

    def run_benchmark(self) -> str:
        """Releases the process from the barrier, waits for it to exit, and returns its last line of output."""
        output, _ = self.process.communicate("go\n")
        if self.process.returncode != 0:
            sys.exit(f"baseline process failed: {self.process.args!r}")
        return output.splitlines()[-1]
