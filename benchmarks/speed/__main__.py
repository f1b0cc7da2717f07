"""Measure warmloop's speed beside its peers, and print Markdown tables.

single: one run of 20 steps. load: 50 runs of 10 steps at once. long: one run of 200 steps, or 500 for
warmloop. start: imports and the command's help. Every contender sends the whole transcript at each step.
"""

import argparse
import asyncio
import contextlib
import itertools
import signal
import sys
from collections.abc import AsyncIterator

from benchmarks.speed import profiling, report, scenarios
from benchmarks.speed.contenders import CONTENDERS, Contender, Failed
from benchmarks.speed.stage import staged
from benchmarks.speed.workload import MODELS
from warmloop import WarmloopError, server


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("-c", "--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("-r", "--rows", nargs="+", choices=scenarios.SCENARIOS, default=scenarios.SCENARIOS)
    parser.add_argument("-n", "--repeats", type=int, default=3)
    parser.add_argument("--provider", choices=MODELS, default="anthropic", help="warmloop's protocol")
    parser.add_argument("--profile", action="store_true", help="sample warmloop's worker with py-spy")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats is at least 1")
    return options


async def measure(
    contender: Contender, rows: set[str], options: argparse.Namespace
) -> AsyncIterator[scenarios.Figures]:
    if "start" in rows:
        yield scenarios.start(contender)
    if chosen := [name for name in scenarios.ON_STAGE if name in rows]:
        async with staged(contender, options.provider) as stage:
            await scenarios.warm_up(stage)
            for name in chosen:
                spy = profiling.sampled(stage.processes["worker"].pid, f"{contender.name}-{name}")
                with spy if options.profile and contender.rivals else contextlib.nullcontext():
                    figures = await scenarios.ON_STAGE[name](stage)
                yield figures


async def main(options: argparse.Namespace) -> None:
    # The server is in a session of its own, and would outlive a plain exit.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    machine = report.machine(await server.find_binary())
    samples: report.Samples = {name: {} for name in options.contenders}
    # In turns, so that a slow spell of the machine does not fall on one contender.
    for rows, repeat in itertools.product(
        ({"single", "load"}, {"start", "long"}), range(1, options.repeats + 1)
    ):
        for name, found in samples.items():
            async for figures in measure(CONTENDERS[name], rows & set(options.rows), options):
                for row, value in figures.items():
                    found.setdefault(row, []).append(value)
                if shown := ", ".join(f"{row} {value:.2f}" for row, value in figures.items()):
                    print(f"{repeat}/{options.repeats} {name}: {shown}", file=sys.stderr)
    note = f"Medians of {options.repeats}. warmloop spoke {options.provider}'s protocol to a fake vendor"
    note += ", under a profiler." if options.profile else "."
    print(f"{machine}\n{note}\n\n{report.figures(samples)}\n\n{report.ratios(samples)}".rstrip())


if __name__ == "__main__":
    try:
        asyncio.run(main(parse()))
    except (Failed, WarmloopError) as error:
        sys.exit(str(error))
