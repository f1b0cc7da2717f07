"""Callbacks around model calls and tools. They run in the process that serves the run, once an attempt."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from warmloop.errors import ConfigError
from warmloop.logs import logger, scrub


class HookEvent(StrEnum):
    LLM_REQUEST = "llm_request"
    LLM_TEXT = "llm_text"
    LLM_RETRY = "llm_retry"
    """The text given so far for this event's `step` is void, and will be generated again."""
    LLM_RESPONSE = "llm_response"
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    APPROVAL = "approval"
    RESULT = "result"
    """The last event of a stream. Hooks do not get it."""


@dataclass(frozen=True, slots=True)
class HookContext:
    event: HookEvent
    run_id: str
    agent: str
    step: int
    attempt: int = 1
    data: dict[str, Any] = field(default_factory=dict)


Hook = Callable[[HookContext], object]


class Hooks:
    def __init__(self) -> None:
        self._hooks: dict[HookEvent, tuple[Hook, ...]] = {}

    def on(self, event: HookEvent, hook: Hook) -> Callable[[], None]:
        """Add a function, sync or async. Returns the function that removes it."""
        if event not in list(HookEvent) or not callable(hook):
            raise ConfigError(f"hooks.on takes a HookEvent and a function, not {event!r} and {hook!r}")
        self._hooks[event] = (*self._hooks.get(event, ()), hook)

        def remove() -> None:
            self._hooks[event] = tuple(other for other in self._hooks[event] if other is not hook)

        return remove

    async def fire(self, context: HookContext) -> None:
        for hook in self._hooks.get(context.event, ()):
            try:
                if inspect.isawaitable(outcome := hook(context)):
                    await outcome
            except Exception as error:
                logger().error(
                    "warmloop.hook_failed",
                    hook_event=context.event.value,
                    run_id=context.run_id,
                    error=scrub(f"{type(error).__name__}: {error}"),
                )
