"""A contract test for an `LLMProvider` of your own."""

from dataclasses import replace

from warmloop.providers.base import LLMProvider, PrefixStore, Reply, Request, Started
from warmloop.providers.calling import create, events
from warmloop.providers.errors import CacheRefused
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message, ToolCall
from warmloop.records.model import Settings, ToolSpec, Traits
from warmloop.records.usage import Usage

_TOOL = ToolSpec(
    name="find_order",
    description="Look up an order.",
    parameters='{"type":"object","properties":{"order_id":{"type":"string"}},"required":["order_id"]}',
)
_QUESTION = Message(role="user", content=("Where is order 17?",))
_FOLLOW_UP = Message(role="user", content=("Thank you. Answer in one sentence.",))
# What a transcript looks like after compaction: no native blocks, and user text straight after a result.
_REBUILT = (
    _QUESTION,
    Message(
        role="assistant", tool_calls=(ToolCall(id="call_17", name=_TOOL.name, arguments='{"order_id":"17"}'),)
    ),
    Message(role="tool", call_id="call_17", name=_TOOL.name, content=("Shipped.",)),
    _FOLLOW_UP,
)


async def check_provider(provider: LLMProvider, model: str) -> None:
    """Make five short calls as the engine would. Raises `AssertionError`, naming the rule that was broken.

    The rules hold whatever the model says, so the provider may talk to a real server.
    """
    traits = provider.traits(Settings(provider=provider.name, model=model))
    _check_traits(provider, traits)
    settings = Settings(provider=provider.name, model=model, max_output_tokens=traits.default_output_tokens)
    request = Request(settings=settings, system="You track orders.", tools=(_TOOL,), messages=(_QUESTION,))
    try:
        first = await _call(provider, request)
        calls = first.message.tool_calls
        named = tuple(call.model_copy(update={"id": call.id or f"call_{i}"}) for i, call in enumerate(calls))
        results = [
            Message(role="tool", call_id=call.id, name=call.name, content=("Shipped.",)) for call in named
        ]
        said = Message.model_validate_json(first.message.model_copy(update={"tool_calls": named}).compact())
        await _call(provider, replace(request, messages=(_QUESTION, said, *(results or [_FOLLOW_UP]))))
        await _call(provider, replace(request, messages=_REBUILT))
        await _call(provider, request, omit=first.cache_fields)
        await provider.aclose()
        plain = await create(provider, request, None)
        _check_reply(provider, settings, plain)
        _require(not plain.cache_fields, "without a hint, no cache field may be sent")
    finally:
        await provider.aclose()


async def _call(provider: LLMProvider, request: Request, omit: tuple[str, ...] = ()) -> Reply:
    breakpoints = ("tools", "system", f"message:{len(request.messages) - 1}")
    hint = PromptCacheHint(prefix_key="0" * 64, breakpoints=breakpoints, ttl_seconds=None, omit=omit)
    try:
        first, *texts, reply = [event async for event in events(provider, request, hint)]
    except CacheRefused as refused:
        _require(refused.field not in omit, f"{refused.field} was refused although hint.omit names it")
        return await _call(provider, request, (*omit, refused.field))
    except ValueError as error:
        raise AssertionError(
            f"a call must give Started and a Reply, or raise a ProviderError: {error}"
        ) from error
    _require(isinstance(first, Started), "a stream must begin with Started")
    deltas = [text for text in texts if isinstance(text, str)]
    _require(deltas == texts, "only text may come between Started and the Reply")
    assert isinstance(reply, Reply)
    _check_reply(provider, request.settings, reply)
    _require("".join(deltas).endswith(reply.message.text), "the streamed text must hold the reply's text")
    _require(not set(omit) & set(reply.cache_fields), "a field in hint.omit may not be sent")
    return reply


def _check_traits(provider: LLMProvider, traits: Traits) -> None:
    lifetimes = [tier.seconds for tier in traits.tiers]
    _require(lifetimes == sorted(set(lifetimes)), "tiers must run from the shortest lifetime to the longest")
    _require(
        not traits.stores_prefix or isinstance(provider, PrefixStore), "stores_prefix needs a PrefixStore"
    )
    secrets = provider.secrets()
    _require(not isinstance(secrets, str) and all(secrets), "secrets() must list strings that are not empty")
    _require(not any(secret in provider.account for secret in secrets), "account may not hold a secret")


def _check_reply(provider: LLMProvider, settings: Settings, reply: Reply) -> None:
    message = reply.message
    _require(message.role == "assistant", "a reply's role must be assistant")
    _require(reply.stop != "tool_use" or bool(message.tool_calls), "stop is tool_use, but there is no call")
    _require(reply.stop != "end" or not message.tool_calls, "a reply with calls must stop with tool_use")
    _check_usage(reply.usage)
    billed = provider.bill(settings, reply.usage).usage
    dollars = {"cost_usd", "saved_usd"}
    same = billed.model_dump(exclude=dollars) == reply.usage.model_dump(exclude=dollars)
    _require(same, "bill() may not change the counts")
    _require((billed.cost_usd or 0) >= 0, "a cost cannot be negative")


def _check_usage(usage: Usage) -> None:
    _require(
        usage.uncached_input_tokens >= 0, "input_tokens must be the whole prompt, reads and writes included"
    )
    long, written = usage.cache_creation_long_input_tokens, usage.cache_creation_input_tokens
    _require(0 <= long <= written, "the long write must be a part of the write")
    _require(0 <= usage.reasoning_tokens <= usage.output_tokens, "reasoning must be a part of the output")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
