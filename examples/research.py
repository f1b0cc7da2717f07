"""A research agent that fans out to sub-agents under one budget. With no API key it runs on the emulator."""

import asyncio
import pydoc

from offline import vendor_or_emulator

from warmloop import Agent, AgentConfig, Budget, ToolError, tool
from warmloop.testing import Call, Say

# Rendered up front: sync tools run in parallel threads, and pydoc is not safe there.
MANUALS = {module: pydoc.plain(pydoc.render_doc(module)) for module in ("csv", "json", "tomllib")}


@tool(idempotent=True)
def read_manual(module: str) -> str:
    """Read the manual of a Python module."""
    if module not in MANUALS:
        raise ToolError(f"Choose one of: {', '.join(MANUALS)}")
    return MANUALS[module]


reader = Agent(
    "reader",
    description="Reads one module's manual and reports on it.",
    config=AgentConfig(system_prompt="Read the manual that you are asked about. Report in two sentences."),
    tools=[read_manual],
)
lead = Agent(
    "lead",
    config=AgentConfig(
        system_prompt="Give each module to a reader, all at once. Then compare their reports.",
        budget=Budget(steps=20, tokens=200_000),
    ),
    tools=[reader],
)


async def main() -> None:
    result = await lead.run(f"Compare these Python modules: {', '.join(MANUALS)}.")
    print(result.output)
    print(f"{result.steps} model calls and {result.usage.input_tokens:,} input tokens, sub-agents included")


def script(prompt):
    if prompt.step:
        return "\n".join(result.splitlines()[0] for result in prompt.results)
    if "reader" in prompt.tools:
        return Say(calls=[Call("reader", {"prompt": module}) for module in MANUALS])
    return Say(calls=[Call("read_manual", {"module": prompt.last_user})])


if __name__ == "__main__":
    with vendor_or_emulator(script):
        asyncio.run(main())
