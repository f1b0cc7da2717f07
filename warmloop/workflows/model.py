"""Asking the model: each request gets its hint here, and each result is booked."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import FailureError

from warmloop.cache.hint import build_hint
from warmloop.cache.planner import choose_tier, observe
from warmloop.records import names
from warmloop.records.calls import ModelCall, ModelResult, Recorded, RunContext
from warmloop.records.messages import Message
from warmloop.records.run import LastRequest, State, Turn
from warmloop.records.transcript import Cursor, ref
from warmloop.records.wire import attempts_of
from warmloop.workflows import display, meters
from warmloop.workflows.steps import now, perform

# Far more than `Limits.retry_for` allows for vendor errors. It bounds a call that kills its worker.
MAX_ATTEMPTS = 100
PING_ATTEMPTS = 3

T = TypeVar("T")


class Model:
    def __init__(self, state: State, *, conversation: bool) -> None:
        self.state = state
        self.conversation = conversation
        self.cancelled = False
        """A cancel that meets a finished activity is swallowed by the SDK, so it is kept here too."""
        self.unbooked = 0
        """Calls in flight. A history that closed now would lose what they use."""

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise asyncio.CancelledError

    def call(self, prompt: Cursor, stable: tuple[int, ...], **extra: Any) -> ModelCall:
        state = self.state
        hint = build_hint(state, stable)
        was_stored = bool(state.last and state.last.call.cache and state.last.call.cache.stored)
        return ModelCall(
            cache=hint,
            step=state.step + 1,
            agent=state.plan.agent,
            prompt=prompt,
            session=state.session,
            outgrown=was_stored and not (hint and hint.stored),
            retry_for=state.plan.limits.retry_for,
            clock_speed=state.plan.limits.clock_speed,
            **extra,
        )

    async def step(self, turn: Turn, max_output_tokens: int | None = None) -> ModelResult:
        """Send the transcript as it stands. The reply is booked but not appended."""
        state = self.state
        if state.unanswered:
            call = state.unanswered.model_copy(update={"voids": state.unanswered.step})
        else:
            tail = await self._context(turn)
            self._choose_lifetime()
            cursor = state.cursor
            call = state.unanswered = self.call(
                cursor,
                # The entry before is marked too: a wide step can push it out of the vendor's lookback.
                (cursor.base.count, cursor.base.count + len(cursor.new)),
                tail=tail,
                publish_text=turn.stream_text,
                max_output_tokens=max_output_tokens,
                voids=turn.voided,
            )
        scheduled_at = now()
        result = await self.send(call)
        turn.steps, turn.voided = turn.steps + 1, 0
        self._advance(call, result, result.started_within(scheduled_at, now()))
        return result

    async def send(self, call: ModelCall) -> ModelResult:
        state = self.state
        if call.purpose != "ping":
            self.check_cancelled()
        result = await (_detached(self._book(call)) if self.conversation else self._book(call))
        if call.purpose != "ping":
            self.check_cancelled()  # A reply may end before its worker hears of the cancel.
        if isinstance(result, FailureError):
            raise result
        state.step += call.purpose != "ping"
        refused = (drop.field for drop in result.cache.dropped if drop.lasting)
        state.omit = tuple(dict.fromkeys((*state.omit, *refused)))
        return result

    async def _book(self, call: ModelCall) -> ModelResult | FailureError:
        state, limits, ping = self.state, self.state.plan.limits, call.purpose == "ping"
        last = state.last
        self.unbooked += 1
        try:
            result = await perform(
                names.PING if ping else names.MODEL,
                call.model_copy(update={"allowance": state.allowance()}),
                ModelResult,
                timeout=limits.model_timeout,
                attempts=PING_ATTEMPTS if ping else MAX_ATTEMPTS,
                heartbeat=limits.heartbeat_timeout,
                summary=display.request_summary(call, state.plan.traits),
                # A call that is cut short is billed too, and only its worker knows for how much.
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
        except FailureError as error:
            state.spend(attempts_of(error).used)
            return error
        finally:
            self.unbooked -= 1
        state.spend(result.billed, steps=0 if ping else 1)
        meters.count(state.plan, call, result, last)
        return result

    def _advance(self, call: ModelCall, result: ModelResult, started_at: float) -> None:
        state, last, usage = self.state, self.state.last, result.usage
        if last and last.wait:
            pause = (started_at - last.started_at) * state.plan.limits.clock_speed
            state.pauses = observe(state.pauses, last.wait, pause)
        if result.cache.stored_cache:
            state.resent_tokens += usage.uncached_input_tokens
        if not call.prompt.base.count:
            state.floor_tokens = usage.input_tokens
        state.unanswered = None
        state.cursor = call.prompt.at(call.prompt.head)
        state.last = LastRequest(
            call=call,
            usage=usage,
            lifetime_seconds=result.cache.lifetime_seconds,
            started_at=started_at,
            touched_at=started_at,
        )

    def _choose_lifetime(self) -> None:
        """A change of lifetime writes the prefix again, so it is made only where that happens anyway."""
        state, plan, last = self.state, self.state.plan, self.state.last
        if not (plan.policy and plan.policy.ttl_seconds == "auto" and plan.traits.tiers):
            return
        idle = (now() - last.touched_at) * plan.limits.clock_speed if last else 0
        if state.ttl_seconds is None or (last and idle > (last.lifetime_seconds or state.ttl_seconds)):
            tokens = self.next_prompt_tokens()
            cached = tokens if plan.policy.cache_history else min(plan.prefix_tokens, tokens)
            state.ttl_seconds = choose_tier(
                plan.traits,
                cached,
                state.pauses,
                tokens - cached,
                conversation=self.conversation,
                keep_alive=plan.policy.keep_alive,
            ).seconds

    def next_prompt_tokens(self) -> int:
        state = self.state
        known = state.last.usage.input_tokens if state.last else 0
        return (known or state.plan.prefix_tokens + state.cursor.base.size // 4) + sum(
            ref(entry).tokens for entry in state.cursor.new
        )

    async def _context(self, turn: Turn) -> str:
        """The per-request context as a tail, or in the transcript where it may not be taken back."""
        state = self.state
        if not state.plan.has_context:
            return ""
        asked = RunContext(agent=state.plan.agent, step=state.step + 1, metadata=turn.metadata)
        message = (await perform(names.CONTEXT, asked, Recorded, local=True, summary="context")).entry
        if not isinstance(message, Message):
            return ""
        if state.plan.traits.transient_tail:
            return message.text
        if (link := ref(message)).digest != state.context:
            state.context = link.digest
            state.cursor = state.cursor.add(message)
        return ""


async def _detached(work: Coroutine[Any, Any, T]) -> T:
    """An interrupt does not wait for the worker, but what the call has used is booked when it reports."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        raise
