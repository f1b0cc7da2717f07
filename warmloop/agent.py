"""The agent: a definition, and the way to run it from a script."""

import inspect
import json
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from pydantic import BaseModel

from warmloop.config import AgentConfig
from warmloop.errors import ConfigError
from warmloop.hooks import HookContext, Hooks
from warmloop.providers import PROVIDERS
from warmloop.providers.base import LLMProvider
from warmloop.records.messages import Media
from warmloop.records.model import ToolSpec
from warmloop.records.plan import Budget, Snapshot, ToolRule
from warmloop.records.run import RunResult
from warmloop.tools import FunctionTool, Toolset, check_name, tool

if TYPE_CHECKING:
    from warmloop.client import Client
    from warmloop.conversations import Conversation

Prompt = str | Sequence[str | Media]

_TASK = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "The task in full. The agent sees nothing else."}
    },
    "required": ["prompt"],
    "additionalProperties": False,
}


class StartOptions(TypedDict, total=False):
    id: str | None
    """Join the run or conversation with this id, or start it."""
    key_salt: str
    budget: Budget
    snapshot: Snapshot | None
    """Go on from this transcript, with the definition that it has pinned."""


class RunOptions(StartOptions, total=False):
    metadata: Mapping[str, Any]
    """JSON for tools and the context function. It is recorded in history."""


@dataclass(frozen=True, slots=True)
class SubAgent:
    """An agent as another's tool. It runs as a child workflow."""

    agent: "Agent"
    spec: ToolSpec
    rule: ToolRule


class Agent:
    def __init__(
        self,
        name: str = "agent",
        *,
        config: AgentConfig | None = None,
        tools: Sequence["Callable[..., Any] | Agent | SubAgent | Toolset"] = (),
        provider: LLMProvider | None = None,
        description: str = "",
        output_type: type[BaseModel] | None = None,
        context: Callable[..., Any] | None = None,
        task_queue: str | None = None,
    ) -> None:
        """
        Args:
            tools: Functions, other agents and MCP servers.
            provider: Your own provider, or a built-in one with its own key or SDK client.
            description: What a parent agent reads about this one.
            output_type: The answer is parsed into this model.
            context: Gives changing text, such as the time, for each request. It may take a `RunContext`.
            task_queue: By default the agent's name.
        """
        self.name = check_name(name, "The agent")
        self.config = config or AgentConfig()
        self.provider, self.description = provider, description
        self.output_type, self.context = output_type, context
        self.task_queue = task_queue or name
        self.hooks = Hooks()
        self.toolsets = [item for item in tools if isinstance(item, Toolset)]
        self.tools = [_as_tool(item) for item in tools if not isinstance(item, Toolset)]
        self._check()

    def _check(self) -> None:
        if not isinstance(self.config, AgentConfig):
            raise ConfigError(f"config must be an AgentConfig, not {type(self.config).__name__}")
        if self.provider is not None and not isinstance(self.provider, LLMProvider):
            raise ConfigError("Agent(provider=) takes an LLMProvider. A name goes in AgentConfig(provider=)")
        if self.provider is None and self.config.provider not in (None, *PROVIDERS):
            raise ConfigError(
                f"Unknown provider {self.config.provider!r}. Choose one of: {', '.join(PROVIDERS)}"
            )
        if self.provider is not None and (self.config.base_url or self.config.headers):
            raise ConfigError("With Agent(provider=), give base_url and headers to that provider")
        kind = self.output_type
        if kind is not None and not (inspect.isclass(kind) and issubclass(kind, BaseModel)):
            raise ConfigError(f"output_type must be a pydantic model, not {kind!r}")
        check_unique(self.name, [item.spec.name for item in self.tools])

    def as_tool(
        self, *, name: str | None = None, description: str | None = None, approval: bool = False
    ) -> SubAgent:
        """This agent as a tool. Listing the agent itself among `tools` does the same, with the defaults."""
        spec = ToolSpec(
            name=check_name(name or self.name, "The tool"),
            description=description or self.description or f"Give a task to the {self.name} agent.",
            parameters=json.dumps(_TASK, separators=(",", ":")),
        )
        return SubAgent(self, spec, ToolRule(agent=self.name, approval=approval))

    # Temporal is imported by the first run, and not by every program that defines an agent.

    async def run(
        self, prompt: Prompt, *, client: "Client | None" = None, **options: Unpack[RunOptions]
    ) -> RunResult:
        """Run to the end in this process. Cancelling the call cancels the run."""
        from warmloop import local

        return await local.run(self, prompt, client, options)

    async def resume(self, id: str, *, client: "Client | None" = None) -> RunResult:
        """Go on in this process with a run that crashed, failed or was cancelled."""
        from warmloop import local

        return await local.resume(self, id, client)

    def stream(
        self, prompt: Prompt, *, client: "Client | None" = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[HookContext, None]:
        """Like `run`, but yields text and step events as they happen, and `HookEvent.RESULT` last."""
        from warmloop import local

        return local.stream(self, prompt, client, options)

    def conversation(
        self, *, client: "Client | None" = None, **options: Unpack[StartOptions]
    ) -> AbstractAsyncContextManager["Conversation"]:
        """Serve a conversation in this process while the block lasts. It stays open for a later block."""
        from warmloop import local

        return local.conversation(self, client, options)


def check_unique(agent: str, names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"Agent {agent} has two tools named {name!r}")
        seen.add(name)


def _as_tool(item: "Callable[..., Any] | Agent | SubAgent") -> FunctionTool[..., Any] | SubAgent:
    if isinstance(item, Agent):
        return item.as_tool()
    return item if isinstance(item, FunctionTool | SubAgent) else tool(item)
