"""The OpenAI Agents SDK on Responses, with tracing off. Its local mode makes the model call local."""

import asyncio
from datetime import timedelta

from agents import Agent, RunConfig, Runner
from temporalio import activity, workflow
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from benchmarks.speed.workers import INLINE, serve_peer
from benchmarks.speed.workload import MAX_STEPS, MODELS, QUEUE, SYSTEM, TOOLS

activities = [activity.defn(function) for function in TOOLS]
tools = [activity_as_tool(function, start_to_close_timeout=timedelta(minutes=1)) for function in activities]
agent = Agent(name=QUEUE, model=MODELS["openai"], instructions=SYSTEM, tools=tools)


@workflow.defn
class Run:
    @workflow.run
    async def run(self, prompt: str) -> str:
        # The plugin cannot decode a plain string with this release of openai, and older ones are slower.
        asked = [{"role": "user", "content": [{"type": "input_text", "text": prompt}]}]
        untraced = RunConfig(tracing_disabled=True)
        return (await Runner.run(agent, asked, max_turns=MAX_STEPS, run_config=untraced)).final_output


plugin = OpenAIAgentsPlugin(ModelActivityParameters(use_local_activity=INLINE), add_temporal_spans=False)
asyncio.run(serve_peer(Run, plugin, activities=activities))
