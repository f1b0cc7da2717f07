"""warmloop as users run it: default settings, with the sandbox, caching, prices and the usage log on."""

import asyncio
import sys

from benchmarks.speed.workers import INLINE
from benchmarks.speed.workload import MAX_STEPS, MODELS, QUEUE, SYSTEM, TOOLS
from warmloop import Agent, AgentConfig, serve, tool

config = AgentConfig(model=MODELS[sys.argv[2]], system_prompt=SYSTEM, max_steps=MAX_STEPS)
tools = [tool(idempotent=True, inline=True)(function) for function in TOOLS] if INLINE else TOOLS
asyncio.run(serve(Agent(QUEUE, config=config, tools=tools)))
