"""Worker processes to kill."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


async def until(condition, timeout=60):
    """Wait for a condition, sync or async, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)


class Workers:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.wait()

    def spawn(self, *arguments, **variables):
        """Run Python from the project's root. Its output goes to `process.log`."""
        log = self.folder / f"process-{len(self.processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | variables,
                stdout=output,
                stderr=output,
            )
        process.log = log
        self.processes.append(process)
        return process

    async def start(self, *targets, **variables):
        """Serve agents given as `module:name`, and return once the worker has started."""
        process = self.spawn("-m", "tests.support.serve", *targets, **variables)

        def ready():
            assert process.poll() is None, process.log.read_text()
            return "worker_started" in process.log.read_text()

        await until(ready)
        return process
