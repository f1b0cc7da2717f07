"""Takes one HTTP request through faults, holds, the script and the cache."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from aiohttp import web

from warmloop.testing.emulator.anthropic import BedrockMessages, Messages, VertexMessages
from warmloop.testing.emulator.chat import Chat, Compatible
from warmloop.testing.emulator.exchange import Exchange
from warmloop.testing.emulator.faults import Fault, Hold, Rejected, Rule, take
from warmloop.testing.emulator.gemini import GenerateContent
from warmloop.testing.emulator.gemini_caches import CachedContents
from warmloop.testing.emulator.openrouter import OpenRouter
from warmloop.testing.emulator.prompt import Json, dumps
from warmloop.testing.emulator.protocol import MIDWAY, Endpoint, Protocol
from warmloop.testing.emulator.responses import Responses
from warmloop.testing.emulator.script import Say, Script, play
from warmloop.testing.emulator.state import State

MAX_BODY = 32 * 1024 * 1024
PROJECT = "{project:(?:projects/[^/]+/locations/[^/]+/)?}"
GOOGLE = "/gemini/{version:v1|v1alpha|v1beta|v1beta1}/" + PROJECT
GENERATE = "{publisher:(?:publishers/google/)?}models/{model}:{verb:generateContent|streamGenerateContent}"
RAW_PREDICT = "publishers/anthropic/models/{model}:{verb:rawPredict|streamRawPredict}"
MODEL_ROUTES: dict[str, type[Protocol]] = {
    "/anthropic/v1/messages": Messages,
    "/anthropic/model/{model:.+}/{verb:invoke|invoke-with-response-stream}": BedrockMessages,
    "/anthropic/{version:(?:v1/)?}" + PROJECT + RAW_PREDICT: VertexMessages,
    "/openai/v1/responses": Responses,
    "/openai/v1/chat/completions": Chat,
    "/azure/openai/v1/responses": Responses,
    "/azure/openai/v1/chat/completions": Chat,
    "/openrouter/api/v1/chat/completions": OpenRouter,
    "/openai-compatible/v1/chat/completions": Compatible,
    GOOGLE + GENERATE: GenerateContent,
}
AFTER_START = ("lost_reply", "cut_stream", "short_stream", "stream_error")
"""The faults that strike a request which has been accepted and billed."""

E = TypeVar("E", bound=Endpoint)
log = logging.getLogger("warmloop.emulator")


class Server(State):
    def __init__(
        self, script: Script, speed: float, window: int | None, latency: float, keep_bodies: bool
    ) -> None:
        super().__init__(speed, window)
        self.script, self.latency, self.keep_bodies = script, latency, keep_bodies
        self.requests: list[Exchange] = []
        """Every model call, in order of arrival."""
        self.cache_requests: list[Exchange] = []
        """Every call to Gemini's `cachedContents`."""
        self._faults: list[Rule[Fault]] = []
        self._holds: list[Rule[Hold]] = []

    def _app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY + 1)
        for path, protocol in MODEL_ROUTES.items():
            app.router.add_post(path, partial(self._serve, protocol, self._respond))
        manage = partial(self._serve, CachedContents, self._manage)
        app.router.add_route("*", GOOGLE + "cachedContents{name:(?:/[^/]+)?}", manage)
        return app

    async def _serve(
        self,
        kind: type[E],
        respond: Callable[[E, web.Request], Awaitable[web.StreamResponse]],
        request: web.Request,
    ) -> web.StreamResponse:
        _, vendor, path = request.path.split("/", 2)
        exchange = Exchange(vendor, request.method, f"/{path}", request.headers, b"", self.clock.now())
        call = kind(self, exchange, {**request.query, **request.match_info})
        try:
            response = await respond(call, request)
        except Rejected as error:
            response = _error(call, error)
        except Exception as error:
            # A 500 would be retried, and the test would hang instead of failing.
            log.exception("The emulator's script or one of its predicates raised")
            response = _error(call, Rejected(f"The emulator could not answer: {error!r}"))
        finally:
            exchange.close(keep_body=self.keep_bodies)
        if not response.prepared and request.transport and not request.transport.is_closing():
            exchange.status = response.status
        return response

    async def _receive(self, call: Endpoint, request: web.Request, record: list[Exchange]) -> Fault | None:
        exchange = call.exchange
        try:
            exchange.body = await request.read()
            exchange.at = self.clock.now()
            with _well_formed():
                call.open()
        except web.HTTPRequestEntityTooLarge:
            raise Rejected("Request exceeds the maximum allowed number of bytes.", 413) from None
        except ConnectionError:
            raise Rejected("The request was cut short.") from None
        finally:
            record.append(exchange)
        return take(self._faults, exchange, lambda fault: fault.applies(exchange))

    async def _respond(self, call: Protocol, request: web.Request) -> web.StreamResponse:
        fault = await self._receive(call, request, self.requests)
        if fault and fault.kind == "stream_error" and not call.stream:
            fault = Fault.overloaded()
        starts, refusal = fault is None or fault.kind in AFTER_START, None
        if starts:
            try:
                self._answer(call)
            except Rejected as error:
                starts, refusal = False, error
        hold = await self._before_start(call.exchange, starts)
        if refusal:
            raise refusal
        if fault and not starts:
            return _failure(call, request, fault)
        call.begin()
        return await _deliver(call, request, fault.kind if fault else "", hold)

    def _answer(self, call: Protocol) -> None:
        """A ping does not reach the script, which may count its calls."""
        with _well_formed():
            call.admit()
        call.answer(
            Say(stop="length", thinking=False) if call.exchange.ping else play(self.script, call.prompt)
        )

    async def _manage(self, call: CachedContents, request: web.Request) -> web.StreamResponse:
        fault = await self._receive(call, request, self.cache_requests)
        starts = fault is None or fault.kind in AFTER_START
        hold = await self._before_start(call.exchange, starts)
        if fault and not starts:
            return _failure(call, request, fault)
        with _well_formed():
            reply = call.perform()
        await _wait(hold, after_start=True)
        return _hang_up(request) if fault else _response(200, reply, None)

    async def _before_start(self, exchange: Exchange, starts: bool) -> Hold | None:
        hold = take(self._holds, exchange, lambda hold: starts or not hold.after_start)
        await asyncio.sleep(self.latency)
        await _wait(hold, after_start=False)
        return hold


@contextmanager
def _well_formed() -> Iterator[None]:
    """A body of the wrong shape is the caller's fault."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Rejected(f"The request body is malformed: {error!r}") from None


async def _wait(hold: Hold | None, *, after_start: bool) -> None:
    if hold and hold.after_start == after_start:
        hold.reached.set()
        await asyncio.wrap_future(hold.released)


def _response(status: int, body: Json | str | bytes, headers: Mapping[str, str] | None) -> web.Response:
    text = dumps(body) if isinstance(body, dict) else body
    response = web.Response(status=status, body=text.encode() if isinstance(text, str) else text)
    response.content_type = "application/json"
    response.headers.update(headers or {})
    return response


def _error(call: Endpoint, error: Rejected) -> web.Response:
    return _response(error.status, call.error_body(error), call.error_headers(error))


def _hang_up(request: web.Request) -> web.Response:
    if request.transport:
        request.transport.close()
    return web.Response()


def _failure(call: Endpoint, request: web.Request, fault: Fault) -> web.Response:
    if fault.kind == "disconnect":
        return _hang_up(request)
    if fault.kind == "raw":
        return _response(fault.status, fault.body, fault.headers)
    if fault.kind != "error_in_200":
        raise call.rejection(fault)
    error = call.rejection(Fault.overloaded())
    if not (isinstance(call, Protocol) and call.stream):
        return _response(200, call.error_body(error), None)
    return _response(
        200, call.frame(call.error_event(error, started=False)), {"content-type": call.stream_type}
    )


def _halves(call: Protocol) -> tuple[bytes, bytes]:
    """The response's body, split after its start and some text."""
    reply = call.reply()
    if not call.stream:
        body = dumps(reply).encode()
        return body[: len(body) // 2], body[len(body) // 2 :]
    events = list(call.events(reply))
    middle = next((i for i, event in enumerate(events) if event is MIDWAY), 1)
    frames = [call.frame(event) for event in events if event is not MIDWAY]
    return b"".join(frames[:middle]), b"".join(frames[middle:]) + call.closing()


async def _deliver(call: Protocol, request: web.Request, fault: str, hold: Hold | None) -> web.StreamResponse:
    head, tail = _halves(call)
    if fault == "lost_reply":
        return _hang_up(request)
    if fault == "stream_error":
        tail = call.frame(call.error_event(call.rejection(Fault.overloaded()), started=True))
    response = web.StreamResponse()
    response.content_type = call.stream_type if call.stream else "application/json"
    call.exchange.status = 200
    # A client may have died while its request was held.
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(head)
        await _wait(hold, after_start=True)
        if fault == "cut_stream":
            _hang_up(request)
        elif fault != "short_stream":
            await response.write(tail)
    return response
