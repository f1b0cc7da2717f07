"""One small workflow per shared prefix and account: it picks who goes first, and owns the stored cache."""

import contextlib

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from warmloop.records import names
from warmloop.records.base import Stored
from warmloop.records.prefix import RENEW_SECONDS, WAIT_SECONDS, Grant, PrefixAsk, PrefixOwner
from warmloop.records.wire import decode, encode
from warmloop.workflows.steps import now, perform, wait


@workflow.defn(name=names.PREFIX)
class Prefix:
    @workflow.init
    def __init__(self, value: RawValue) -> None:
        self._owner = decode(PrefixOwner, value)
        self._grant = self._owner.grant
        self._led_until = 0.0
        """Until then a leader is at work, unless it settles first."""
        self._sessions = {"", "earlier"} if self._grant.cache else set()
        """Up to two askers: enough to know whether the cache is shared."""
        self._asked = False

    @workflow.run
    async def run(self, value: RawValue) -> None:
        await workflow.wait_condition(lambda: self._asked or self._grant.expires_at > 0)
        while True:
            if (until := self._until()) > now():
                if workflow.info().is_continue_as_new_suggested() and self._at_rest():
                    workflow.continue_as_new(encode(self._owner.model_copy(update={"grant": self._grant})))
                await self._sleep(until)
            elif self._grant.cache:
                await self._delete()
            elif workflow.all_handlers_finished():
                return
            else:
                await workflow.wait_condition(
                    lambda: workflow.all_handlers_finished() or self._until() > now()
                )

    async def _sleep(self, until: float) -> None:
        await wait(lambda: self._until() != until, until - now())

    def _until(self) -> float:
        return max(self._led_until, self._grant.expires_at)

    def _at_rest(self) -> bool:
        return self._led_until <= now() and workflow.all_handlers_finished()

    async def _delete(self) -> None:
        # Askers wait meanwhile, or one could adopt the cache that is about to go.
        doomed, self._grant, self._led_until = self._grant, Grant(), now() + RENEW_SECONDS
        self._sessions.clear()
        # A cache that cannot be deleted still ends by itself.
        with contextlib.suppress(FailureError):
            owner = self._owner.model_copy(update={"grant": doomed})
            await perform(names.DELETE_CACHE, owner, Stored, timeout=RENEW_SECONDS / 3, attempts=2)
        self._led_until = 0

    @workflow.update(name=names.ASK)
    async def ask(self, value: RawValue) -> RawValue:
        ask, self._asked = decode(PrefixAsk, value), True
        if self._led_until > now():
            await wait(lambda: self._led_until <= now(), min(self._led_until - now(), WAIT_SECONDS))
            if ask.ttl_seconds is None or self._led_until > now():
                return encode(self._grant)
        if self._grant.cache and self._grant.cache.name == ask.lost:
            self._grant = Grant()
        if len(self._sessions) < 2:
            self._sessions.add(ask.session)
        if ask.ttl_seconds is not None and self._grant.serves(now(), ask.ttl_seconds):
            return encode(self._grant)
        self._led_until = now() + (WAIT_SECONDS if ask.ttl_seconds is None else RENEW_SECONDS)
        return encode(self._grant.model_copy(update={"lead": True}))

    @workflow.signal(name=names.SETTLE)
    def settle(self, value: RawValue) -> None:
        """The leader's response has begun, or it has stored or extended the cache, or it has given up."""
        self._grant, self._led_until = decode(Grant, value), 0

    @workflow.update(name=names.RELEASE)
    async def release(self, value: RawValue) -> RawValue:
        """A run has outgrown the cache. If no other has used it, it goes now. Returns what was deleted."""
        grant = self._grant
        if not grant.cache or self._led_until > now() or self._sessions != {decode(PrefixAsk, value).session}:
            return encode(Grant())
        await self._delete()
        return encode(grant)
