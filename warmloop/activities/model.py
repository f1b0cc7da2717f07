"""The model call: fail-open within an attempt, and errors in the classes that Temporal acts on."""

import asyncio
import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, TemporalError

from warmloop.activities import events, telemetry
from warmloop.activities.hosted import Hosted, find_agent
from warmloop.activities.prefixes import ColdStarts, Expiring, Shared, StoredCaches
from warmloop.activities.replies import build_request, message_to_record
from warmloop.activities.runtime import heartbeats, own_handle, permanent, this_run, upload
from warmloop.activities.transcripts import Transcripts
from warmloop.errors import WarmloopError
from warmloop.hooks import HookContext, HookEvent
from warmloop.logs import logger, scrub
from warmloop.providers import calling
from warmloop.providers.base import LLMProvider, PrefixStore, Reply, Request, Started
from warmloop.providers.errors import (
    CacheLost,
    CacheRefused,
    ContextOverflow,
    PermanentError,
    ProviderError,
    TransientError,
    UnusableReply,
)
from warmloop.records import names
from warmloop.records.base import clean
from warmloop.records.calls import Attempts, Dropped, HintFate, ModelCall, ModelResult, TextBatch
from warmloop.records.hint import PromptCacheHint
from warmloop.records.transcript import Parcel
from warmloop.records.usage import Usage
from warmloop.records.wire import MAX_PAYLOAD_BYTES, decode, encode

FIRST_DELAY, LONGEST_DELAY = 0.5, 60
# Failures that are billed get fewer tries than an outage, which costs nothing.
MAX_BILLED_FAILURES, MAX_UNUSABLE = 10, 3
UNSUPPORTED_SECONDS = 3_600
# The workflow needs a reply's text and calls in one payload.
MAX_REPLY_BYTES = 1_500_000
STORED_FIELD = "stored cache"


class ModelActivity:
    def __init__(
        self, agents: Mapping[str, Hosted], transcripts: Transcripts, prefix_queue: str | None
    ) -> None:
        self.agents, self.transcripts, self.prefix_queue = agents, transcripts, prefix_queue
        self.cold_starts, self.stored = ColdStarts(), StoredCaches()
        self.unsupported: Expiring[tuple[Dropped, ...]] = Expiring()
        self._running: set[Attempt] = set()

    @activity.defn(name=names.MODEL)
    async def call(self, value: RawValue) -> RawValue:
        attempt = Attempt(self, decode(ModelCall, value))
        self._running.add(attempt)
        try:
            with heartbeats(attempt.beat):
                return encode(await attempt.run())
        finally:
            self._running.remove(attempt)

    @activity.defn(name=names.PING)
    async def ping(self, value: RawValue) -> RawValue:
        return await self.call(value)

    def stop_calls(self, run_id: str) -> None:
        """For a run that this process has just cancelled. Temporal would say so only at a heartbeat."""
        for attempt in self._running:
            if attempt.info.workflow_id == run_id and attempt.task:
                attempt.stopped = True
                attempt.task.cancel()


class Attempt:
    def __init__(self, worker: ModelActivity, call: ModelCall) -> None:
        self.worker, self.call, self.info = worker, call, activity.info()
        self.agent = find_agent(worker.agents, call.agent)
        details = self.info.heartbeat_details
        self.past = Attempts.model_validate(details[0]) if details else Attempts()
        self.dropped = list(self.past.dropped)
        self.in_flight = Usage()
        """What the vendor has said it will bill for a reply that is still coming."""
        self.task, self.stopped = asyncio.current_task(), False
        self.provider: LLMProvider
        self.request: Request

    async def run(self) -> ModelResult:
        call = self.call
        if self.info.attempt > 1 and (cap := call.allowance.left(0, self.past.used).spent):
            raise permanent(
                f"failed attempts spent the budget in {cap}", names.BUDGET_SPENT, encode(self.past)
            )
        if call.purpose == "ping" and time.time() > self.info.scheduled_time.timestamp() + call.retry_for:
            raise permanent(
                "The cache entry may have ended, so a ping would write it", "TooLate", encode(self.past)
            )
        try:
            transcript = await self.worker.transcripts.load(this_run(), call.prompt)
            self.provider = self.agent.provider(transcript.definition.settings.provider)
        except WarmloopError as error:
            raise permanent(str(error), type(error).__name__, encode(self.past)) from None
        self.request = build_request(call, transcript)
        if voided := call.step if self.info.attempt > 1 else call.voids:
            await self._fire(HookEvent.LLM_RETRY, {}, voided)
        await self._fire(HookEvent.LLM_REQUEST, events.request_data(call))
        with telemetry.model_span(call, self.request.settings) as span:
            try:
                result = await self._exchange()
            except asyncio.CancelledError:
                why = activity.cancellation_details()
                if not (self.stopped or (why and why.cancel_requested)):
                    self.beat()
                    raise
                # A cancellation cannot carry details, and the tokens in flight are billed all the same.
                raise permanent("Cancelled", names.CANCELLED, encode(self._so_far(self.in_flight))) from None
            except Exception as error:
                # Without its cause, whose text has not been scrubbed.
                raise self._failure(error) from None
            telemetry.record_reply(span, call, self.request.settings, result)
        await self._fire(HookEvent.LLM_RESPONSE, events.response_data(call, result))
        return await self._fit(result)

    def beat(self) -> None:
        activity.heartbeat(encode(self._so_far(self.in_flight)))

    def _so_far(self, unbilled: Usage) -> Attempts:
        used = self.past.used
        if unbilled.input_tokens or unbilled.output_tokens:
            used += self.provider.bill(self.request.settings, unbilled).usage
        lasting = tuple(drop for drop in self.dropped if drop.lasting)
        return self.past.model_copy(update={"used": used, "dropped": lasting})

    async def _fire(self, event: HookEvent, data: dict[str, Any], step: int = 0) -> None:
        run_id, step = self.info.workflow_id or "", step or self.call.step
        await self.agent.hooks.fire(
            HookContext(event, run_id, self.call.agent, step, self.info.attempt, data)
        )

    async def _exchange(self) -> ModelResult:
        call, hint = self.call, self.call.cache
        queue = self.worker.prefix_queue or self.info.task_queue
        shared = Shared(call, hint, self.provider, self.request, queue) if hint else None
        # Timed here, a little before Temporal would, so that it counts towards `retry_for`.
        limit = self.info.start_to_close_timeout
        async with (
            asyncio.timeout(limit.total_seconds() * 0.98 if limit else None),
            self.worker.cold_starts.turn(shared if self._may_be_cold() else None) as begun,
        ):
            await self._use_stored_cache(shared)
            started_at = time.time()
            reply = await self._send_failing_open(shared, begun)
        if shared and reply.usage.cached_input_tokens:
            shared.mark_warm(started_at, reply.lifetime_seconds or 0)
        return self._result(reply, started_at)

    def _may_be_cold(self) -> bool:
        hint, request = self.call.cache, self.request
        if hint is None or hint.stored or self.call.prompt.base.count:
            return False
        traits = self.provider.traits(request.settings)
        size = len(request.system) + sum(
            len(tool.description) + len(tool.parameters) for tool in request.tools
        )
        return traits.readable_on_start and size // 3 >= max(traits.min_cache_tokens, 1)

    async def _use_stored_cache(self, shared: Shared | None, lost: str = "") -> None:
        if shared is None or not isinstance(self.provider, PrefixStore):
            return
        paid = Usage()
        if shared.hint.stored:
            grant, paid = await self.worker.stored.lease(shared, self.provider, lost)
            self._refer_to(grant.cache.name if grant.cache else "", grant.refused)
        elif self.call.outgrown:
            paid = await self.worker.stored.release(shared, self.provider)
        self.past = self.past.model_copy(update={"used": self.past.used + paid})

    def _refer_to(self, name: str, why_not: str) -> None:
        self.request = dataclasses.replace(self.request, stored_cache=name)
        if not name:
            self.dropped.append(Dropped(field=STORED_FIELD, reason=why_not, lasting=False))

    async def _send_failing_open(self, shared: Shared | None, begun: Callable[[], None]) -> Reply:
        endpoint = f"{self.provider.name} {self.provider.account} {self.request.settings.model}"
        known = self.worker.unsupported.get(endpoint) or ()
        if shared:
            self.dropped += [drop for drop in known if drop.field not in self._omitted(shared.hint)]
        recovered = False
        while True:
            hint = shared.hint.model_copy(update={"omit": self._omitted(shared.hint)}) if shared else None
            try:
                return await self._send(hint, begun)
            except CacheRefused as error:
                if hint is None or error.field in hint.omit:
                    raise PermanentError(str(error)) from None
                drop = Dropped(field=error.field, reason=scrub(str(error), self.agent.secrets())[:300])
                self.dropped.append(drop)
                logger().warning("warmloop.cache_field_dropped", field=drop.field, reason=drop.reason)
                if error.unsupported:
                    known = (*known, drop)
                    self.worker.unsupported.put(endpoint, known, time.time() + UNSUPPORTED_SECONDS)
            except CacheLost as error:
                if not self.request.stored_cache:
                    raise PermanentError(str(error)) from None
                if recovered:
                    self._refer_to("", scrub(str(error), self.agent.secrets())[:300])
                else:
                    recovered = True
                    await self._use_stored_cache(shared, lost=self.request.stored_cache)

    def _omitted(self, hint: PromptCacheHint) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*hint.omit, *(drop.field for drop in self.dropped if drop.lasting))))

    async def _send(self, hint: PromptCacheHint | None, begun: Callable[[], None]) -> Reply:
        reply, publisher = None, _Publisher(self.call, self.info.attempt)
        async with contextlib.aclosing(calling.events(self.provider, self.request, hint)) as stream:
            async for event in stream:
                begun()
                if isinstance(event, Started):
                    self.in_flight = event.usage
                elif isinstance(event, Reply):
                    reply, self.in_flight = event, event.usage
                elif self.call.purpose == "step":
                    await self._fire(HookEvent.LLM_TEXT, {"text": event})
                    await publisher.add(event)
        if reply is None:
            raise TransientError("The provider's stream ended without a reply")
        await publisher.flush()
        return reply

    def _result(self, reply: Reply, started_at: float) -> ModelResult:
        message = message_to_record(self.call, self.request, reply)
        bill = self.provider.bill(self.request.settings, reply.usage)
        is_answer = self.call.purpose == "step" and reply.stop == "end" and not message.tool_calls
        return ModelResult(
            stop=reply.stop,
            usage=bill.usage,
            cache=HintFate(
                applied=reply.cache_fields,
                dropped=tuple(self.dropped),
                lifetime_seconds=reply.lifetime_seconds,
                stored_cache=self.request.stored_cache,
            ),
            message=message,
            started_at=round(started_at, 3),
            input_price=bill.input_price,
            overhead=None if self.past.used == Usage() else self.past.used,
            cache_reported=reply.cache_reported,
            detail=clean(reply.detail[:2_000]),
            diagnostic=reply.diagnostic,
            served_by=reply.served_by,
            invalid=self.agent.check_output(message.text)
            if is_answer and self.request.settings.output_schema
            else "",
        )

    async def _fit(self, result: ModelResult) -> ModelResult:
        if self.call.purpose == "ping":
            return result
        link = self.worker.transcripts.keep(self.info.workflow_id or "", result.message)
        if link.size <= MAX_PAYLOAD_BYTES:
            return result
        bare = result.message.model_copy(update={"native": ""})
        if len(bare.compact()) > MAX_REPLY_BYTES:
            spent = encode(self._so_far(self.in_flight))
            raise permanent(
                f"The reply has {link.size:,} bytes, which no run can hold", "ReplyTooLarge", spent
            )
        await upload(own_handle(), link.digest, Parcel(loose=(result.message,)))
        return result.model_copy(update={"message": bare, "whole": link})

    def _failure(self, error: Exception) -> ApplicationError:
        if isinstance(error, TimeoutError):
            error = TransientError("The model call timed out")
        elif not isinstance(error, ProviderError):
            # Possibly a bug in a user's provider, which half an hour of retries would only hide.
            error = UnusableReply(f"{type(error).__name__}: {error}")
        usage, unusable = error.usage or self.in_flight, isinstance(error, UnusableReply)
        past = self._so_far(usage)
        since = past.failing_since or time.time()
        failures = past.billed_failures + bool(usage.input_tokens or unusable)
        details = encode(past.model_copy(update={"failing_since": since, "billed_failures": failures}))
        text, kind = scrub(str(error), self.agent.secrets()), type(error).__name__
        logger().warning(
            "warmloop.model_failed", run_id=self.info.workflow_id, attempt=self.info.attempt, error=text
        )
        if not isinstance(error, TransientError):
            return permanent(text, names.OVERFLOW if isinstance(error, ContextOverflow) else kind, details)
        backoff = min(FIRST_DELAY * 2 ** (self.info.attempt - 1), LONGEST_DELAY) * random.uniform(0.8, 1)
        delay = max(error.retry_after or 0, backoff)
        out_of_time = time.time() + delay > since + self.call.retry_for
        if out_of_time or failures >= (MAX_UNUSABLE if unusable else MAX_BILLED_FAILURES):
            return permanent(f"{text} (gave up at attempt {self.info.attempt})", kind, details)
        activity.heartbeat(details)
        return ApplicationError(
            text,
            details,
            type=kind,
            next_retry_delay=timedelta(seconds=delay),
            category=ApplicationErrorCategory.BENIGN,
        )


class _Publisher:
    """Text for remote clients, in batches, as each one costs four events of history."""

    def __init__(self, call: ModelCall, attempt: int) -> None:
        self._call, self._attempt = call, attempt
        self._text: list[str] = []
        self._batches, self._sent_at = 0, time.monotonic()

    async def add(self, text: str) -> None:
        if self._call.publish_text:
            self._text.append(text)
            # A second apart at first, and further apart as a reply goes on.
            if time.monotonic() - self._sent_at >= 1 + self._batches / 30:
                await self.flush()

    async def flush(self) -> None:
        if not self._text:
            return
        batch = TextBatch(step=self._call.step, attempt=self._attempt, text=clean("".join(self._text)))
        self._batches, self._sent_at = self._batches + 1, time.monotonic()
        # A reply is not thrown away for its preview. The text goes with the next batch instead.
        with contextlib.suppress(TemporalError):
            await own_handle().signal(names.TEXT, encode(batch))
            self._text.clear()
