"""What is measured. Each scenario gives figures by the name of their row."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.contenders import Contender, Failed
from benchmarks.speed.stage import Stage, environment

Figures = dict[str, float]

WINDOW = 10
"""The time at a step is the mean of this many steps up to it."""
BUILD = '''
from warmloop import Agent, AgentConfig

def find_order(order_id: str) -> str:
    """Look up an order."""

Agent("support", config=AgentConfig(model="claude-sonnet-5-6"), tools=[find_order])
'''


async def warm_up(stage: Stage) -> None:
    # One run first: a cold worker's imports can trip the deadlock detector.
    await stage.batch(1, 3)
    await stage.batch(4, 10)


async def single(stage: Stage) -> Figures:
    # One run is over in a second, so a single slow moment would decide it.
    return {"single": statistics.median([(await stage.batch(1, 20)).seconds for _ in range(5)]) / 20 * 1_000}


async def load(stage: Stage) -> Figures:
    batch, steps = await stage.batch(50, 10), 50 * 10
    cpu = {f"{name}_cpu": seconds / steps * 1_000 for name, seconds in batch.cpu.items()}
    return cpu | {"rate": steps / batch.seconds}


async def long(stage: Stage) -> Figures:
    if stage.contender.worker == "floor":
        return {}  # It has no transcript to grow.
    steps = 500 if stage.contender.rivals else 200
    batch = await stage.batch(1, steps)
    figures = {
        f"step_{step}": (batch.arrivals[step] - batch.arrivals[step - WINDOW]) / WINDOW * 1_000
        for step in (50, 200, 500)
        if step <= steps
    }
    if steps == 500:
        figures["growth"] = figures["step_500"] / figures["step_50"]
    gaps = [after - before for before, after in itertools.pairwise(batch.arrivals)]
    figures |= {"slowest": max(gaps) * 1_000, "slowest_at": gaps.index(max(gaps)) + 1}
    return figures | {"long_vendor_cpu": batch.cpu["vendor"] / steps * 1_000}


def start(contender: Contender) -> Figures:
    """Whole processes, with the interpreter's own start."""
    if contender.package:
        return {"import": _timed(contender.python(), "-c", f"import {contender.package}")}
    if contender.name != "warmloop":
        return {}
    return {
        "import": _timed(sys.executable, "-c", "import warmloop"),
        "build": _timed(sys.executable, "-c", BUILD),
        "help": _timed(Path(sys.executable).with_name("warmloop"), "--help"),
    }


def _timed(*command: Path | str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # The first pass fills the file and bytecode caches.
        for _ in range(2):
            started = time.perf_counter()
            done = subprocess.run(command, cwd=folder, env=environment(Path(folder)), capture_output=True)
            seconds = time.perf_counter() - started
            if done.returncode:
                raise Failed(f"{' '.join(map(str, command))} failed:\n{done.stderr.decode()}")
    return seconds * 1_000


ON_STAGE = {"single": single, "load": load, "long": long}
SCENARIOS = (*ON_STAGE, "start")
