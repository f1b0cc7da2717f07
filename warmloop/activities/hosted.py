"""What the activities need of an agent."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from warmloop.activities.runtime import permanent
from warmloop.hooks import Hooks
from warmloop.providers.base import LLMProvider
from warmloop.records.calls import RunContext
from warmloop.records.plan import PinRequest, Plan
from warmloop.records.transcript import Definition
from warmloop.tools import Tool


class Hosted(Protocol):
    @property
    def hooks(self) -> Hooks: ...
    async def pin(self, request: PinRequest) -> tuple[Plan, Definition]: ...
    def provider(self, name: str) -> LLMProvider: ...
    async def find_tool(self, name: str) -> Tool | None: ...
    async def context(self, run: RunContext) -> str: ...
    def check_output(self, text: str) -> str:
        """Why the text does not fit the output type, or nothing."""

    def secrets(self) -> Sequence[str]: ...


def find_agent(agents: Mapping[str, Hosted], name: str) -> Hosted:
    if name not in agents:
        served = ", ".join(agents)
        raise permanent(f"Unknown agent {name!r}. This worker serves: {served}", "UnknownAgent")
    return agents[name]
