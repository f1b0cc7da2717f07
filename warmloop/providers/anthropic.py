"""Claude, on Anthropic's API or on a cloud through the SDK's own client."""

import inspect
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import anthropic
import httpx2

from warmloop.errors import ConfigError
from warmloop.providers import messages_api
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
from warmloop.providers.failures import Failure
from warmloop.providers.models import CLAUDE_TIERS, Model
from warmloop.providers.reading import Call, Reader
from warmloop.providers.remote import RemoteProvider
from warmloop.providers.wire import Json, loads
from warmloop.records.hint import PromptCacheHint
from warmloop.records.model import Settings

_SECRETS = ("api_key", "auth_token", "access_token", "aws_access_key", "aws_secret_key", "aws_session_token")
# A redirect would carry the prompt and custom headers to another host.
_OPTIONS: anthropic.RequestOptions = {"max_retries": 0, "follow_redirects": False}


class AnthropicProvider(RemoteProvider):
    """`client` is any async client of the SDK, such as `AsyncAnthropicBedrock` or `AsyncAnthropicVertex`."""

    name = "anthropic"
    default_model = "claude-sonnet-5-6"
    _transport_errors = (*RemoteProvider._transport_errors, anthropic.APIConnectionError)

    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
    ) -> None:
        if client is None:
            options = _client_options(api_key, base_url, headers)
            self._clients = Clients(lambda: _connect(options), lambda made: made._client)
        else:
            check_supplied(
                inspect.iscoroutinefunction(getattr(client, "post", None)), api_key, base_url, headers
            )
            self._clients = Clients(lambda: client, lambda made: made._client)
        first = self._clients.first
        self._first_party = type(first) is anthropic.AsyncAnthropic
        bedrock = isinstance(first, anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicBedrockMantle)
        vertex = isinstance(first, anthropic.AsyncAnthropicVertex)
        self._seller = "aws" if bedrock else "google" if vertex else "anthropic"
        identity = (
            getattr(first, name, None)
            for name in ("api_key", "auth_token", "project_id", "aws_profile", "aws_access_key")
        )
        self._identify(first.base_url, *identity, sorted(first._custom_headers.items()))

    def _credentials(self, client: Any) -> Iterable[object]:
        return [*(getattr(client, name, None) for name in _SECRETS), *client._custom_headers.values()]

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        if model.vendor == "anthropic":
            return model
        # An ARN, or another model on this protocol: markers are the only way to ask for a cache.
        return replace(model, vendor="", caching="cache_control", tiers=CLAUDE_TIERS)

    def _ping_output(self, settings: Settings) -> int | None:
        model = self._model(settings)
        return messages_api.ping_output(settings, model) if model.vendor else None

    def _build(self, request: Request, hint: PromptCacheHint | None, stream: bool) -> Reader:
        model = self._model(request.settings)
        diagnose = self._first_party and bool(model.vendor)
        return messages_api.MessagesReader(
            messages_api.build(request, hint, model, stream=stream, diagnose=diagnose)
        )

    async def _send(self, call: Call) -> AsyncGenerator[Json, None]:
        client = self._clients.get()
        try:
            if self._first_party and not client.middleware:
                response = await client.post(
                    call.path,
                    cast_to=httpx2.Response,
                    content=call.body,
                    options=_OPTIONS,
                    stream=call.stream,
                )
                async with aclosing(read_events(response)) as events:
                    async for event in events:
                        yield event
                return
            # Cloud clients and middleware rewrite the body, and Bedrock frames its stream in its own way.
            result = await client.post(
                call.path,
                cast_to=object,
                body=loads(call.body),
                options=_OPTIONS,
                stream=call.stream,
                stream_cls=anthropic.AsyncStream[object],
            )
            if not call.stream:
                yield result
                return
            async with result:
                async for event in result:
                    yield event
        except anthropic.APIStatusError as error:
            raise Failure(error.status_code, error.body or error.message, error.response.headers) from None


def _connect(options: Json) -> anthropic.AsyncAnthropic:
    try:
        client = anthropic.AsyncAnthropic(**options)
    except anthropic.AnthropicError as error:
        raise ConfigError(f"The Anthropic client could not be made: {error}") from None
    if not ((client.api_key or client.auth_token or "").strip() or client.credentials):
        raise ConfigError("No API key was found. Set ANTHROPIC_API_KEY, or pass api_key")
    return client


def _client_options(api_key: str | None, base_url: str | None, headers: Mapping[str, str] | None) -> Json:
    key = find_key(api_key, "ANTHROPIC_API_KEY", required=False)
    token = "" if key else find_key(None, "ANTHROPIC_AUTH_TOKEN", required=False)
    return {
        # With neither, the SDK looks for a profile or a workload identity.
        "api_key": key or (NO_KEY if base_url and not token else None),
        "auth_token": token or None,
        "base_url": find_url(base_url, "ANTHROPIC_BASE_URL", "") or None,
        "default_headers": check_headers(headers),
    }
