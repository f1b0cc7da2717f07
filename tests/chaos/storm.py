"""The seed fixes each plan, each fault and the order of kills. Their timing is the machine's."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
from collections import Counter, defaultdict

from tests.support.processes import Workers, until
from tests.support.runs import MODELS, model_calls
from warmloop import Client, RunFailed, WarmloopError, server
from warmloop.testing import Call, Emulator, Fault, Say

FAULT_RATE = 0.2
REFUSED = {"anthropic": "diagnostics", "openai": "prompt_cache_key"}
FAULTS = [
    Fault.overloaded(),
    Fault.server_error(),
    Fault.rate_limit(retry_after=1),
    Fault.disconnect(),
    Fault.cut_stream(),
    Fault.cut_stream(clean=True),
    Fault.stream_error(),
    Fault.error_in_200(),
    Fault.lost_reply(),
    Fault.quota(),
    Fault.bad_key(),
    Fault.overflow(),
    *map(Fault.refuse, REFUSED.values()),
]


def numbers(seed, run):
    return [run * 10 + step for step in range(random.Random(f"{seed} {run}").randint(2, 5))]


def script(seed, prompt):
    plan = numbers(seed, int(prompt.messages[0].text))
    if prompt.step < len(plan):
        n = plan[prompt.step]
        pause = {"seconds": random.Random(n).uniform(0, 1)}
        return Say(
            calls=[
                Call("charge", {"n": n} | pause),
                Call("lookup", {"n": n} | pause),
                Call("quick", {"n": n}),
            ]
        )
    return ", ".join(m.text for m in prompt.messages if m.text.startswith(("found", "quick")))


def inject(emu, seed, counts):
    tries, chosen = Counter(), {}

    def pick(exchange):
        if id(exchange) not in chosen:
            key = (exchange.prompt.messages[0].text, exchange.prompt.step)
            tries[key] += 1
            rng = random.Random(f"{seed} {key} {tries[key]}")
            usable = [n for n in range(len(FAULTS)) if n < 12 or [*REFUSED][n - 12] == exchange.vendor]
            chosen[id(exchange)] = rng.choice(usable) if rng.random() < FAULT_RATE else None
            counts["faults drawn"] += chosen[id(exchange)] is not None
        return chosen[id(exchange)]

    for index, fault in enumerate(FAULTS):
        emu.fail(fault, times=None, when=lambda exchange, index=index: pick(exchange) == index)


async def finish(client, vendor, run, counts):
    """What an operator does: submit, wait, and resume a run that has failed."""
    id = f"chaos-{run}"
    while True:
        try:
            await client.submit(vendor, str(run), id=id)
            await client.resume(id)
            return await client.result(id)
        except RunFailed:
            counts["resumes"] += 1
        except WarmloopError:
            await asyncio.sleep(1)


async def storm(folder, runs, seed, timeout, vendors=tuple(MODELS)):
    rng, counts, ledger = random.Random(seed), Counter(runs=runs), folder / "ledger"
    temporal = await server.start(folder, server.free_port(), server.free_port())
    with Emulator(lambda prompt: script(seed, prompt)) as emu, Workers(folder) as pool:
        inject(emu, seed, counts)
        variables = emu.env() | {
            "TEMPORAL_ADDRESS": temporal.address,
            "LEDGER": str(ledger),
            "VENDORS": " ".join(vendors),
        }

        async def worker():
            process = pool.spawn("-m", "tests.chaos.worker", **variables)
            await until(lambda: "worker_started" in process.log.read_text(), timeout)
            return process

        try:
            async with asyncio.timeout(timeout):
                workers = await asyncio.gather(*(worker() for _ in range(3)))
                client = await Client.connect(target_host=temporal.address)
                slots = asyncio.Semaphore(30)

                async def one(run):
                    async with slots:
                        return await finish(client, vendors[run % len(vendors)], run, counts)

                everything = asyncio.gather(*map(one, range(runs)))
                while not everything.done():
                    await asyncio.wait([everything], timeout=rng.uniform(1, 4))
                    victim = rng.randrange(3)
                    workers[victim].kill()
                    counts["worker kills"] += 1
                    if not counts["server restarts"] and len(emu.requests) > runs:
                        os.kill(temporal.pid, signal.SIGKILL)
                        await until(lambda port=temporal.port: server.free_port(port) == port)
                        temporal = await server.start(folder, temporal.port, temporal.ui_port)
                        counts["server restarts"] += 1
                    if not everything.done():
                        workers[victim] = await worker()
                problems = await check(
                    client, emu, seed, await everything, ledger.read_text().splitlines(), counts
                )
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(temporal.pid, signal.SIGKILL)
    return counts, problems


async def check(client, emu, seed, results, ledger, counts):
    problems = []
    for run, result in enumerate(results):
        if result.output != ", ".join(f"found {n}, quick {n}" for n in numbers(seed, run)):
            problems.append(f"run {run} answered {result.output!r}")
        if len({call.cache.prefix_key for call, _ in await model_calls(client, result.id)}) != 1:
            problems.append(f"run {run} changed its prefix key")
    charges = Counter(line for line in ledger if line.startswith("charge"))
    problems += [f"{line} ran {count} times" for line, count in charges.items() if count > 1]

    steps = defaultdict(list)
    # A kill can fall between a request's headers and its body.
    for exchange in filter(lambda exchange: exchange.body, emu.requests):
        steps[exchange.prompt.messages[0].text, exchange.prompt.step].append(exchange)
    for key, exchanges in steps.items():
        for first, again in itertools.pairwise(exchanges):
            counts["requests resent"] += 1
            field = REFUSED.get(first.vendor)
            rest = [[item for item in e.json.items() if item[0] != field] for e in (first, again)]
            only_the_refused_field = (field in first.json) != (field in again.json) and str(rest[0]) == str(
                rest[1]
            )
            if first.body != again.body and not only_the_refused_field:
                problems.append(f"run {key[0]} sent step {key[1]} again with other bytes")
    counts["requests"] = len(emu.requests)
    counts["unsafe calls"] = len(charges)
    counts["outcomes unknown"] = sum(
        "outcome unknown" in text for sent in steps.values() for text in sent[0].prompt.results
    )
    return problems
