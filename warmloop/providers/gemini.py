"""Gemini, on the Gemini API or on Vertex, with its uploaded caches."""

import re
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

import aiohttp
import httpx2
from google import genai
from google.auth import exceptions as auth
from google.genai import _transformers, errors, types

from warmloop.errors import ConfigError
from warmloop.providers import gemini_api, pricing
from warmloop.providers.base import PrefixStore, Request
from warmloop.providers.connection import Clients, check_headers, check_supplied, find_key, find_url, setting
from warmloop.providers.errors import CacheLost, CacheRefused, PermanentError, TransientError
from warmloop.providers.failures import Failure
from warmloop.providers.models import Model
from warmloop.providers.reading import Call, Reader, count, dig
from warmloop.providers.remote import RemoteProvider
from warmloop.providers.wire import Json, dumps
from warmloop.records.hint import PromptCacheHint
from warmloop.records.model import Settings, StoredCache

# Each continuation is billed as a request of its own.
_MAX_REQUESTS = 8
_MAX_LIST_PAGES = 10
_MIN_VERTEX_TTL = 60
_MAX_TTL = 7 * 86_400
_IDLE_SECONDS = 600.0
# As in the other SDKs. httpx2's default would queue every call past the hundredth.
_LIMITS = httpx2.Limits(max_connections=1_000, max_keepalive_connections=100)
_ONCE = types.HttpOptions(retry_options=types.HttpRetryOptions(attempts=1))
# Caches exist only in v1beta, and the SDK defaults to v1.
_BETA = types.HttpOptions(api_version="v1beta")
_LOST = re.compile(
    r"cached? ?content.*(not found|expired|permission denied|not exist)|not found.*cached? ?content"
)


class GeminiProvider(RemoteProvider, PrefixStore):
    """`client` is a `genai.Client` or its `aio`. `prompt_cache_ttl` turns uploaded caches on, in seconds."""

    name = "gemini"
    default_model = "gemini-3.8-flash"
    _seller = "google"
    _transport_errors = (*RemoteProvider._transport_errors, aiohttp.ClientError, auth.TransportError)

    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        prompt_cache_ttl: int | None = None,
    ) -> None:
        self.default_ttl_seconds = _lifetime(prompt_cache_ttl)
        if client is None:
            vertex = setting(None, "GOOGLE_GENAI_USE_ENTERPRISE", "GOOGLE_GENAI_USE_VERTEXAI").lower() in (
                "true",
                "1",
            )
            # On Vertex the SDK chooses between a key and the project's credentials.
            key = api_key if vertex else find_key(api_key, "GOOGLE_API_KEY", "GEMINI_API_KEY")
            url = find_url(base_url, "GOOGLE_VERTEX_BASE_URL" if vertex else "GOOGLE_GEMINI_BASE_URL", "")
            custom = check_headers(headers)
            self._clients = Clients(lambda: _connect(vertex, key, url, custom), _http)
        else:
            check_supplied(
                isinstance(client, genai.Client | genai.client.AsyncClient), api_key, base_url, headers
            )
            self._clients = Clients(lambda: client, _http)
        api = self._clients.first._api_client
        self._vertex = bool(api.vertexai)
        self._identify(api._http_options.base_url, api.api_key, api.project, api.location)

    def _credentials(self, client: Any) -> Iterable[object]:
        api = client._api_client
        sdk_own = ("content-type", "user-agent", "x-goog-api-client")
        headers = [value for name, value in api._http_options.headers.items() if name.lower() not in sdk_own]
        return [api.api_key, getattr(api._credentials, "token", None), *headers]

    def _model(self, settings: Settings) -> Model:
        model = super()._model(settings)
        return model if model.vendor == "gemini" else replace(model, caching="", tiers=())

    def _path(self, settings: Settings) -> str:
        if not re.fullmatch(r"[\w@:/-]+(\.[\w@:/-]+)*", settings.model, re.ASCII):
            raise PermanentError(f"{settings.model!r} is not a Gemini model id")
        return _transformers.t_model(self._clients.first._api_client, settings.model)

    def _call(self, request: Request, hint: PromptCacheHint | None, stream: bool, token: str = "") -> Call:
        model, path = self._model(request.settings), self._path(request.settings)
        return gemini_api.build(request, hint, model, path=path, stream=stream, token=token)

    def _build(self, request: Request, hint: PromptCacheHint | None, stream: bool) -> Reader:
        return gemini_api.GeminiReader(self._call(request, hint, stream))

    async def _events(
        self, reader: Reader, request: Request, hint: PromptCacheHint | None
    ) -> AsyncGenerator[Json, None]:
        assert isinstance(reader, gemini_api.GeminiReader)
        for remaining in reversed(range(_MAX_REQUESTS)):
            async with aclosing(self._send(reader.call)) as events:
                async for event in events:
                    yield event
            if not (remaining and (token := reader.resume())):
                return
            reader.call = self._call(request, hint, reader.call.stream, token)

    async def _send(self, call: Call, method: str = "post") -> AsyncGenerator[Json, None]:
        # The SDK's public calls would rebuild every message as a model, and drop unknown fields.
        api = self._clients.get()._api_client
        request = api._build_request(method, call.path, {}, None if self._vertex else _BETA)
        request.data = call.body
        if request.timeout is None and not api._use_aiohttp():
            request.timeout = _IDLE_SECONDS
        try:
            response = await api._async_request(request, _ONCE, stream=call.stream)
            async with aclosing(response.async_segments()) as chunks:
                async for chunk in chunks:
                    yield chunk
        except errors.APIError as error:
            failure = Failure(error.code, error.details, getattr(error.response, "headers", None))
            names_cache = gemini_api.STORED in call.fields or method in ("patch", "delete")
            if names_cache and failure.status in (400, 403, 404) and _LOST.search(failure.text):
                raise CacheLost(str(failure)) from None
            raise failure from None
        except auth.RefreshError as error:
            raise (TransientError if error.retryable else PermanentError)(str(error)) from None
        except auth.DefaultCredentialsError as error:
            raise PermanentError(str(error)) from None

    async def _caches(self, method: str, path: str, body: Json | None = None) -> Json:
        call = Call(path=path, body=dumps(body) if body else b"", stream=False)
        [answer] = [chunk async for chunk in self._send(call, method)]
        return answer

    async def store_prefix(self, request: Request, label: str, ttl_seconds: int) -> StoredCache:
        held = gemini_api.prefix(request, self._model(request.settings))
        if not held:
            raise CacheRefused("There is no system prompt and no tool to upload", field=gemini_api.STORED)
        if self._vertex:
            # Vertex refuses a cache with no user entry.
            held["contents"] = [{"role": "user", "parts": [{"text": "."}]}]
        model = _transformers.t_caches_model(self._clients.first._api_client, self._path(request.settings))
        with self._classified():
            try:
                cache = await self._adopt(label, ttl_seconds) or await self._caches(
                    "post",
                    "cachedContents",
                    {"model": model, "displayName": label, **held, **self._ttl(ttl_seconds)},
                )
            except Failure as failure:
                if (
                    isinstance(failure.classify(), TransientError)
                    or failure.status == 401
                    or "api_key" in failure.text
                ):
                    raise
                # A 400 is about this prefix. Anything else is about the model or the account.
                raise CacheRefused(
                    str(failure), field=gemini_api.STORED, unsupported=failure.status != 400
                ) from None
            return StoredCache(
                name=cache["name"], tokens=count(dig(cache, "usageMetadata", "totalTokenCount"))
            )

    async def _adopt(self, label: str, ttl_seconds: int) -> Json | None:
        """Creation has no idempotency key, so a retried one looks for its label first."""
        query = {"pageSize": "1000"}
        for _ in range(_MAX_LIST_PAGES):
            page = await self._caches("get", f"cachedContents?{urlencode(query)}")
            for cache in page.get("cachedContents") or ():
                if cache.get("displayName") == label:
                    with suppress(CacheLost):
                        await self.extend_prefix(cache["name"], ttl_seconds)
                        return dict(cache)
            if not page.get("nextPageToken"):
                break
            query["pageToken"] = page["nextPageToken"]
        return None

    def _ttl(self, seconds: int) -> Json:
        return {"ttl": f"{max(seconds, _MIN_VERTEX_TTL) if self._vertex else seconds}s"}

    async def extend_prefix(self, name: str, ttl_seconds: int) -> None:
        with self._classified():
            await self._caches("patch", name, self._ttl(ttl_seconds))

    async def delete_prefix(self, name: str) -> None:
        with suppress(CacheLost), self._classified():
            await self._caches("delete", name)

    def storage_cost(self, settings: Settings, tokens: int, seconds: float, *, created: bool) -> float | None:
        model, private = self._model(settings), settings.prices
        hourly = (
            private.storage_per_hour
            if private and private.storage_per_hour is not None
            else model.storage_per_hour
        )
        price = pricing.rates(model, self._listing(settings), private, tokens)
        # Only Vertex bills the upload.
        upload = (price.input if price else None) if created and self._vertex else 0.0
        if hourly is None or upload is None:
            return None
        return round(max(tokens, 0) * (hourly * max(seconds, 0) / 3_600 + upload) / 1e6, 10)


def _connect(vertex: bool, key: str | None, url: str, headers: dict[str, str]) -> genai.Client:
    # On aiohttp, which the SDK would pick, a timeout covers the whole reply and not a silence in it.
    options = types.HttpOptions(
        base_url=url or None, headers=headers, httpx_async_client=httpx2.AsyncClient(limits=_LIMITS)
    )
    try:
        return genai.Client(vertexai=vertex, api_key=key, http_options=options)
    except (ValueError, auth.DefaultCredentialsError) as error:
        raise ConfigError(f"The Gemini client could not be made: {error}") from None


def _http(client: Any) -> Any:
    return client._api_client._async_httpx_client


def _lifetime(argument: int | None) -> int | None:
    source = "GEMINI_PROMPT_CACHE_TTL" if argument is None else "prompt_cache_ttl"
    text = setting(None, source) if argument is None else str(argument)
    if text and not (re.fullmatch(r"[0-9]{1,7}s?", text) and 0 < int(text.rstrip("s")) <= _MAX_TTL):
        raise ConfigError(f"{source} must be a whole number of seconds from 1 to {_MAX_TTL}, not {text!r}")
    return int(text.rstrip("s")) if text else None
