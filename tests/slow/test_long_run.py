import asyncio
import os
import time

import psutil
import pytest

from tests.support.processes import until
from tests.support.runs import assert_warm, history_bytes, tool_loop

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("ledger")]

APP = "tests.support.app:agent"


@pytest.mark.parametrize("steps", [200, 2_000])
async def test_a_long_run_on_two_workers_is_warm_at_every_step(emulate, client, workers, steps):
    emu = emulate(tool_loop(steps), window=10**9, keep_bodies=False)
    # Without eager activities, each step goes to whichever worker polls first.
    both = await asyncio.gather(*(workers.start(APP, EAGER="") for _ in range(2)))
    id = await client.submit(os.environ["AGENT"], "Go")
    running, peak = asyncio.create_task(client.result(id)), 0
    while not (await asyncio.wait([running], timeout=0.1))[0]:
        peak = max(peak, *(psutil.Process(worker.pid).memory_info().rss for worker in both))

    assert (running.result().output, len(emu.requests)) == ("done", steps + 1)
    assert_warm(emu.requests)
    served = [worker.log.read_text().count("warmloop.usage") for worker in both]
    assert min(served) > steps / 10
    runs, size = len(await (await client.find(id)).lineage()), await history_bytes(client, id)
    print(f"\n{steps} steps {served}: {size / 1e6:.2f} MB in {runs} runs, peak {peak / 1e6:.0f} MB a worker")


async def test_report_the_time_from_a_kill_to_the_same_request(emu, client, workers):
    """The time is printed for the docs, and not asserted."""
    emu.script, seconds = tool_loop(10), []
    serving = await workers.start(APP)
    for wait in (0, 1.6, 2.5, 3.5, 4.6):
        hold, before = (
            emu.hold(lambda exchange: exchange.prompt.step == 10, after_start=True),
            len(emu.requests),
        )
        id = await client.submit(os.environ["AGENT"], f"Go {wait}")
        await until(hold.reached.is_set)
        standby = await workers.start(APP)
        await asyncio.sleep(wait)
        serving.kill()
        killed_at, serving = time.time(), standby
        await client.result(id)
        cut, again = emu.requests[before + 10 :]
        assert again.body == cut.body
        seconds.append(round(again.at - killed_at, 1))
    print(f"\nFrom kill -9 to the same request: {seconds} s")
