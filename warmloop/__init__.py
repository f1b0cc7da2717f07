"""Run LLM agents as Temporal workflows and keep their prompts in the vendor's cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmloop.agent import Agent as Agent
    from warmloop.client import Client as Client
    from warmloop.config import AgentConfig as AgentConfig
    from warmloop.errors import ConfigError as ConfigError
    from warmloop.errors import RunFailed as RunFailed
    from warmloop.errors import WarmloopError as WarmloopError
    from warmloop.hooks import HookContext as HookContext
    from warmloop.hooks import HookEvent as HookEvent
    from warmloop.mcp import MCPServer as MCPServer
    from warmloop.providers.base import LLMProvider as LLMProvider
    from warmloop.records.calls import RunContext as RunContext
    from warmloop.records.hint import PromptCacheHint as PromptCacheHint
    from warmloop.records.hint import PromptCachePolicy as PromptCachePolicy
    from warmloop.records.messages import Media as Media
    from warmloop.records.plan import Budget as Budget
    from warmloop.records.plan import Limits as Limits
    from warmloop.records.plan import Snapshot as Snapshot
    from warmloop.records.run import RunResult as RunResult
    from warmloop.records.usage import Prices as Prices
    from warmloop.records.usage import Usage as Usage
    from warmloop.tools import ToolContext as ToolContext
    from warmloop.tools import ToolError as ToolError
    from warmloop.tools import tool as tool
    from warmloop.worker import WarmloopPlugin as WarmloopPlugin
    from warmloop.worker import serve as serve

# Each name is imported when it is first used, so that a program pays only for what it touches.
_NAMES = {
    "agent": ("Agent",),
    "client": ("Client",),
    "config": ("AgentConfig",),
    "errors": ("ConfigError", "RunFailed", "WarmloopError"),
    "hooks": ("HookContext", "HookEvent"),
    "mcp": ("MCPServer",),
    "providers.base": ("LLMProvider",),
    "records.calls": ("RunContext",),
    "records.hint": ("PromptCacheHint", "PromptCachePolicy"),
    "records.messages": ("Media",),
    "records.plan": ("Budget", "Limits", "Snapshot"),
    "records.run": ("RunResult",),
    "records.usage": ("Prices", "Usage"),
    "tools": ("ToolContext", "ToolError", "tool"),
    "worker": ("WarmloopPlugin", "serve"),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
