"""The floor: two activities a step that do nothing, and no vendor."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

from benchmarks.speed.workers import INLINE, serve_peer
from benchmarks.speed.workload import answer

TIMEOUT = timedelta(minutes=1)


@activity.defn
async def model(done: int) -> int:
    return done


@activity.defn
async def tool(done: int) -> int:
    return done + 1


@workflow.defn
class Run:
    @workflow.run
    async def run(self, steps: int) -> str:
        call_tool, done = workflow.execute_local_activity if INLINE else workflow.execute_activity, 0
        while await workflow.execute_activity(model, done, start_to_close_timeout=TIMEOUT) < steps:
            done = await call_tool(tool, done, start_to_close_timeout=TIMEOUT)
        return answer(done)


asyncio.run(serve_peer(Run, activities=[model, tool]))
