"""One way to call any provider, whichever optional parts of the contract it has."""

import inspect
from collections.abc import AsyncGenerator, Callable
from functools import lru_cache

from warmloop.providers.base import LLMProvider, Reply, Request, Started
from warmloop.providers.errors import TransientError
from warmloop.records.hint import PromptCacheHint


async def events(
    provider: LLMProvider, request: Request, hint: PromptCacheHint | None
) -> AsyncGenerator[Started | str | Reply, None]:
    """Yield `Started`, text and then the `Reply`, from `stream` if overridden, else from `create`."""
    if type(provider).stream is LLMProvider.stream:
        reply = await create(provider, request, hint)
        yield Started(reply.usage)
        if text := reply.message.text:
            yield text
        yield reply
        return
    takes_hint = _declares_cache(type(provider).stream)
    stream = provider.stream(request, cache=hint) if takes_hint else provider.stream(request)
    event, usage = None, None
    try:
        async for event in stream:
            if isinstance(event, Started):
                usage = event.usage
            yield event
    finally:
        if isinstance(stream, AsyncGenerator):
            await stream.aclose()
    if not isinstance(event, Reply):
        raise TransientError(f"The stream of {provider.name} did not end with a Reply", usage=usage)


async def create(provider: LLMProvider, request: Request, hint: PromptCacheHint | None) -> Reply:
    """The whole reply from `create`, which gets the hint only if it declares `cache`."""
    if _declares_cache(type(provider).create):
        return await provider.create(request, cache=hint)
    return await provider.create(request)


@lru_cache(maxsize=256)
def _declares_cache(method: Callable[..., object]) -> bool:
    # A wrapper that forwards **kwargs would otherwise turn caching off in silence.
    parameters = inspect.signature(method).parameters.values()
    return any(p.name == "cache" or p.kind is p.VAR_KEYWORD for p in parameters)
