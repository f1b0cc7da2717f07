"""The cost benchmark's bills, against those of the real workflow and the emulator on a scaled clock."""

import asyncio
import itertools
import os
from pathlib import Path

import pytest

from benchmarks.cost import POLICIES, Trace, bill_trace, load
from tests.support.runs import filler, make_agent, serving
from warmloop import Limits, PromptCachePolicy
from warmloop.testing import Call, Say

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SPEED = 10
MODEL, READ = "claude-opus-5", 0.1
# Each is the wait after a request: for a tool or a person, and its seconds.
OWN = [
    [("tool", 20), ("tool", 700), ("turn", 400), ("tool", 30)],
    [("turn", 900), ("tool", 30), ("tool", 1_000)],
    [("tool", 1_700), ("turn", 60)],
]


def plans():
    """With `TRACES` set, also three stretches of real traces around a long pause."""
    found = []
    for trace in load(Path(os.environ["TRACES"])) if os.environ.get("TRACES") else ():
        waits = [
            ("turn" if a.ends_turn else "tool", b.start_s - a.start_s)
            for a, b in itertools.pairwise(trace.requests[:8])
        ]
        if (
            max((seconds for _, seconds in waits), default=0) > 400
            and sum(seconds for _, seconds in waits) < 1_800
        ):
            found.append(waits)
    return OWN + found[:3]


async def test_bills_agree(emulate, client):
    cases = list(itertools.product(plans(), ("default", "auto", "5m")))

    def script(prompt):
        waits, _ = cases[int(prompt.system.split()[0])]
        kind, seconds = waits[prompt.step] if prompt.step < len(waits) else ("turn", 0)
        return Say(calls=[Call("work", {"seconds": seconds})]) if kind == "tool" else "Over to you"

    async def work(seconds: float) -> str:
        await asyncio.sleep(seconds / SPEED)
        return filler(seconds, 4_000)

    policies = {"default": {}, "auto": {"ttl_seconds": "auto"}, "5m": {"keep_alive": False}}
    agents = [
        make_agent(
            work,
            model=MODEL,
            system_prompt=f"{index} {filler(index, 80_000)}",
            prompt_cache=PromptCachePolicy(**policies[policy]),
            limits=Limits(clock_speed=SPEED),
        )
        for index, (_, policy) in enumerate(cases)
    ]

    async def play(index):
        chat = client.conversation(agents[index].name, task_queue=agents[0].task_queue)
        await asyncio.sleep(index * 0.3)
        await chat.send("Go")
        for kind, seconds in cases[index][0]:
            if kind == "turn":
                await asyncio.sleep(seconds / SPEED)
                await chat.send("Go on")
        # The pings after the last request are part of the bill.
        await asyncio.sleep(1_000 / SPEED)

    emu = emulate(script, speed=SPEED)
    async with serving(client, *agents):
        await asyncio.gather(*map(play, range(len(cases))))

    for index, (waits, policy) in enumerate(cases):
        sent = [exchange for exchange in emu.requests if exchange.prompt.system.startswith(f"{index} ")]
        steps = [exchange for exchange in sent if not exchange.ping]
        requests = [
            {
                "start_s": step.at - steps[0].at,
                "input": step.input_tokens,
                "reusable": before,
                "ends_turn": kind == "turn",
            }
            for step, before, (kind, _) in zip(
                steps, [0, *(s.input_tokens for s in steps)], [*waits, ("turn", 0)], strict=False
            )
        ]
        expected = bill_trace(Trace.model_validate({"requests": requests}), POLICIES[policy], READ)
        billed = sum(
            e.input_tokens + (READ - 1) * e.read + 0.25 * e.written + 0.75 * e.written_long for e in sent
        )
        print(f"{policy}: {billed:,.0f} with {len(sent) - len(steps)} pings; the benchmark has {expected}")
        assert (billed, len(sent) - len(steps)) == (pytest.approx(expected.cost, rel=0.01), expected.pings)
