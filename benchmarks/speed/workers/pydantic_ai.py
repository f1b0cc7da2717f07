"""Pydantic AI on Messages. It has no local-activity mode."""

import asyncio

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
from pydantic_ai.usage import UsageLimits
from temporalio import workflow

from benchmarks.speed.workers import serve_peer
from benchmarks.speed.workload import MAX_STEPS, MODELS, QUEUE, SYSTEM, TOOLS

# `instructions=` would be stored again with every message.
agent = Agent(
    f"anthropic:{MODELS['anthropic']}",
    name=QUEUE,
    system_prompt=SYSTEM,
    tools=TOOLS,
    capabilities=[TemporalDurability()],
)


@workflow.defn
class Run(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=MAX_STEPS))).output


asyncio.run(serve_peer(Run, PydanticAIPlugin()))
