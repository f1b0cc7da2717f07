"""Where `cache_control` markers go, on Anthropic's protocol and on Chat Completions alike."""

from dataclasses import dataclass, field

from warmloop.providers.base import Request
from warmloop.providers.remote import Fields
from warmloop.providers.wire import Json
from warmloop.records.hint import PromptCacheHint

_MAX_MARKERS = 4


@dataclass(frozen=True, slots=True)
class Markers:
    member: Json = field(default_factory=dict)
    """What a marked block gains. Every marker has the same lifetime, as a longer may not follow a shorter."""
    tools: bool = False
    system: bool = False
    messages: tuple[int, ...] = ()


def place(request: Request, hint: PromptCacheHint | None, fields: Fields, system: str) -> Markers:
    if hint is None:
        return Markers()
    on_tools = bool(request.tools) and "tools" in hint.breakpoints
    on_system = bool(system) and "system" in hint.breakpoints
    indexes = sorted({index for index in hint.messages if 0 <= index < len(request.messages)})
    if not (on_tools or on_system or indexes) or not fields.take("cache_control"):
        return Markers()
    marker = (
        {"type": "ephemeral", "ttl": "1h"} if fields.take_long("cache_control.ttl") else {"type": "ephemeral"}
    )
    room = _MAX_MARKERS - on_tools - on_system
    return Markers({"cache_control": marker}, on_tools, on_system, tuple(indexes[-room:]))
