"""`warmloop worker` with default settings, with the sandbox, caching, prices and the usage log on."""

import sys

from benchmarks.speed.workers import INLINE
from benchmarks.speed.workload import MAX_STEPS, MODELS, QUEUE, SYSTEM, TOOLS
from warmloop import Agent, AgentConfig, tool
from warmloop.cli import main

config = AgentConfig(model=MODELS[sys.argv[2]], system_prompt=SYSTEM, max_steps=MAX_STEPS)
tools = [tool(idempotent=True, inline=True)(function) for function in TOOLS] if INLINE else TOOLS
agent = Agent(QUEUE, config=config, tools=tools)
sys.argv[1:] = ["worker", "__main__:agent"]
main()
