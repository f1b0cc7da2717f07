"""The four providers that go through OpenAI's SDK."""

import asyncio
import inspect
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import httpx2
import openai

from warmloop.providers import chat_api, gpt, pricing, responses_api
from warmloop.providers.base import Request
from warmloop.providers.connection import (
    NO_KEY,
    Clients,
    check_headers,
    check_supplied,
    find_key,
    find_url,
    read_events,
)
from warmloop.providers.errors import PermanentError
from warmloop.providers.failures import Failure
from warmloop.providers.models import IN_MEMORY, RETAINED, Model
from warmloop.providers.reading import Call, Reader
from warmloop.providers.remote import RemoteProvider, without_renewal
from warmloop.providers.wire import Json, as_object
from warmloop.records.hint import PromptCacheHint
from warmloop.records.model import Settings, Traits

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

Token = Callable[[], str | Awaitable[str]]

# A redirect would carry the prompt and custom headers to another host.
_OPTIONS: openai.RequestOptions = {
    "max_retries": 0,
    "follow_redirects": False,
    "security": {"bearer_auth": True},
}
# OpenRouter forgets a conversation's upstream after this long, so a later ping may warm the wrong one.
_STICKY_SECONDS = 600


class _OpenAISdk(RemoteProvider):
    _transport_errors = (*RemoteProvider._transport_errors, openai.APIConnectionError)

    def __init__(
        self,
        *,
        api_key: str | Token | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        client: openai.AsyncOpenAI | None = None,
    ) -> None:
        if client is not None:
            check_supplied(isinstance(client, openai.AsyncOpenAI), api_key, base_url, headers)
            self._clients = Clients(lambda: client, lambda made: made._client)
        else:
            key = _awaited(api_key) if callable(api_key) else self._find_key(api_key, base_url)
            url, custom = self._find_url(base_url), check_headers(headers)
            self._clients = Clients(lambda: self._make(key, url, custom), lambda made: made._client)
        first = self._clients.first
        self._identify(
            first.base_url,
            first.api_key,
            first.organization,
            first.project,
            sorted(first._custom_headers.items()),
        )

    @abstractmethod
    def _find_key(self, api_key: str | None, base_url: str | None) -> str: ...

    @abstractmethod
    def _find_url(self, base_url: str | None) -> str: ...

    def _make(self, key: Any, url: str, headers: dict[str, str]) -> openai.AsyncOpenAI:
        client = openai.AsyncOpenAI(api_key=key, base_url=url, default_headers=headers)
        if self.name != "openai":
            # The SDK has filled these from OPENAI_* variables, which are not this host's business.
            client.organization = client.project = client.admin_api_key = None
            client._custom_headers = headers
        return client

    def _credentials(self, client: Any) -> Iterable[object]:
        return [client.api_key, getattr(client, "_azure_ad_token", None), *client._custom_headers.values()]

    async def _send(self, call: Call) -> AsyncGenerator[Json, None]:
        try:
            response = await self._clients.get().post(
                call.path, cast_to=httpx2.Response, content=call.body, options=_OPTIONS, stream=call.stream
            )
        except openai.APIStatusError as error:
            raise Failure(error.status_code, error.body or error.message, error.response.headers) from None
        async with aclosing(read_events(response)) as events:
            async for event in events:
                yield event


class OpenAIProvider(_OpenAISdk):
    """OpenAI, or with `base_url` any server that speaks Responses."""

    name = "openai"
    default_model = "gpt-6.2-sol"
    _seller = "openai"

    def _find_key(self, api_key: str | None, base_url: str | None) -> str:
        return find_key(api_key, "OPENAI_API_KEY", required=not base_url) or NO_KEY

    def _find_url(self, base_url: str | None) -> str:
        return find_url(base_url, "OPENAI_BASE_URL", "https://api.openai.com/v1")

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        return model if model.vendor == "openai" else replace(model, vendor="", caching="key", tiers=())

    def _ping_output(self, settings: Settings) -> int | None:
        return 0

    def _build(self, request: Request, hint: PromptCacheHint | None, stream: bool) -> Reader:
        model, chain = self._model(request.settings), responses_api.can_chain(request)
        call = responses_api.build(request, hint, model, stream=stream, chain=chain)
        limit = responses_api.output_limit(request.settings, model)
        return responses_api.ResponsesReader(call, None if model.vendor else limit)

    async def _events(
        self, reader: Reader, request: Request, hint: PromptCacheHint | None
    ) -> AsyncGenerator[Json, None]:
        for chained in (responses_api.can_chain(request), False):
            try:
                async with aclosing(self._send(reader.call)) as events:
                    async for event in events:
                        yield event
                return
            except Failure as failure:
                if not (chained and responses_api.lost_chain(failure)):
                    raise
            model = self._model(request.settings)
            reader.call = responses_api.build(request, hint, model, stream=reader.call.stream, chain=False)


class AzureProvider(OpenAIProvider):
    """Azure OpenAI on Responses. `api_key` may be a function, sync or async, that gives an Entra token."""

    name = "azure"
    default_model = ""
    _seller = "azure"

    def _find_key(self, api_key: str | None, base_url: str | None) -> str:
        return find_key(api_key, "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")

    def _find_url(self, base_url: str | None) -> str:
        url = find_url(base_url, "AZURE_OPENAI_ENDPOINT").rstrip("/")
        return url if url.endswith("/v1") else f"{url.removesuffix('/openai')}/openai/v1"

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        if not (settings.model_family and model.vendor):
            return _unasked(model)
        return replace(model, tiers=(IN_MEMORY, RETAINED)) if model.azure_in_memory else model


class _Chat(_OpenAISdk):
    def _ping_output(self, settings: Settings) -> int | None:
        # A thinking budget is derived from the output limit, and another budget is another entry.
        extra = as_object(settings.extra_body) or {}
        if settings.reasoning_effort or extra.keys() & {"reasoning", "reasoning_effort", "thinking"}:
            return None
        return gpt.MIN_OUTPUT_TOKENS if self._model(settings).vendor == "openai" else 1

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        if model.vendor == "openai":
            return replace(model, tiers=model.tiers[:1])  # Chat has no 12-hour lifetime.
        return replace(model, caching="") if model.caching == "stored" else model

    def _build(self, request: Request, hint: PromptCacheHint | None, stream: bool) -> Reader:
        model = self._model(request.settings)
        return chat_api.ChatReader(
            chat_api.build(request, hint, model, stream=stream, router=self.name == "openrouter")
        )


class OpenRouterProvider(_Chat):
    name = "openrouter"
    default_model = "anthropic/claude-sonnet-5.5"
    _seller = "openrouter"

    def _find_key(self, api_key: str | None, base_url: str | None) -> str:
        return find_key(api_key, "OPENROUTER_API_KEY")

    def _find_url(self, base_url: str | None) -> str:
        return find_url(base_url, "OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1")

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        sticky = tuple(tier for tier in model.tiers if tier.seconds < _STICKY_SECONDS)
        tiers = sticky + without_renewal(model.tiers[len(sticky) :])
        return replace(model, tiers=tiers, caching="key" if model.caching == "retention" else model.caching)


class OpenAICompatibleProvider(_Chat):
    """vLLM, SGLang, llama.cpp, Ollama, DeepSeek and any other server with Chat Completions."""

    name = "openai-compatible"

    def _find_key(self, api_key: str | None, base_url: str | None) -> str:
        return find_key(api_key, "OPENAI_COMPATIBLE_API_KEY", required=False) or NO_KEY

    def _find_url(self, base_url: str | None) -> str:
        return find_url(base_url, "OPENAI_COMPATIBLE_BASE_URL")

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        return model if settings.model_family else _unasked(model)

    def _listing(self, settings: Settings) -> "ModelInfo | None":
        """A name alone gives no price, since anyone can host a model."""
        hosted = pricing.listing(settings.model_family or settings.model, None, self._url)
        return hosted or (pricing.listing(settings.model_family, None) if settings.model_family else None)

    def traits(self, settings: Settings) -> Traits:
        traits = super().traits(settings)
        # vLLM refuses a limit that its window cannot hold, so an unknown model keeps the server's own.
        return traits if traits.context_window else traits.model_copy(update={"default_output_tokens": None})


def _unasked(model: Model) -> Model:
    """What a deployment supports does not follow from its name, so it gets no cache field."""
    return replace(model, caching="", tiers=(), transient_tail=False)


def _awaited(token: Token) -> Callable[[], Awaitable[str]]:
    async def fetch() -> str:
        try:
            # A sync credential may block on the network.
            value = await asyncio.to_thread(token)
            return await value if inspect.isawaitable(value) else value
        except OSError:
            raise
        except Exception as error:
            raise PermanentError(f"No token could be fetched: {error}") from error

    return fetch
