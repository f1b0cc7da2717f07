"""The worker's side of sharing a prefix. All of it fails open: at worst a request goes uncoordinated."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, TypeVar

from temporalio import activity
from temporalio.client import WithStartWorkflowOperation, WorkflowHandle
from temporalio.common import RawValue, WorkflowIDConflictPolicy
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode

from warmloop.activities.runtime import cancellable, update_with_start
from warmloop.logs import logger, scrub
from warmloop.providers.base import LLMProvider, PrefixStore, Request
from warmloop.providers.errors import CacheLost, ProviderError, TransientError
from warmloop.records import names
from warmloop.records.base import digest
from warmloop.records.calls import ModelCall
from warmloop.records.hint import PromptCacheHint
from warmloop.records.prefix import RENEW_SECONDS, WAIT_SECONDS, Grant, PrefixAsk, PrefixOwner
from warmloop.records.usage import Usage
from warmloop.records.wire import decode, encode

REFUSAL_SECONDS = 600
OUTAGE_SECONDS = 10
# The workflow bounds the wait. This only adds time for the round trip.
PATIENCE_SECONDS = WAIT_SECONDS + 1

V = TypeVar("V")


class Expiring(Generic[V]):
    """A small map whose entries end."""

    def __init__(self, most: int = 10_000) -> None:
        self._most = most
        self._entries: dict[str, tuple[float, V]] = {}

    def get(self, key: str) -> V | None:
        until, value = self._entries.get(key, (0.0, None))
        return value if until > time.time() else None

    def put(self, key: str, value: V, until: float) -> None:
        self._entries.pop(key, None)
        self._entries[key] = (until, value)
        if len(self._entries) > self._most:
            del self._entries[next(iter(self._entries))]


# What is warm is a fact about the vendor, so all workers of a process share it.
_warm: Expiring[bool] = Expiring()


@dataclass(frozen=True, slots=True)
class Shared:
    """One prefix on one account."""

    call: ModelCall
    hint: PromptCacheHint
    provider: LLMProvider
    request: Request
    queue: str

    @property
    def id(self) -> str:
        return f"warmloop-prefix-{digest(self.provider.account, self.hint.prefix_key, self.queue)}"

    @property
    def handle(self) -> WorkflowHandle[Any, Any]:
        return activity.client().get_workflow_handle(self.id)

    def mark_warm(self, since: float, lifetime_seconds: float) -> None:
        _warm.put(self.id, True, since + lifetime_seconds / self.call.clock_speed)

    async def ask(self, ask: PrefixAsk) -> Grant | None:
        start: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            names.PREFIX,
            encode(PrefixOwner(agent=self.call.agent, provider=self.request.settings.provider)),
            id=self.id,
            task_queue=self.queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            # It must end even if no worker is left. A successor finds a live cache by its label.
            execution_timeout=timedelta(seconds=60 if ask.ttl_seconds is None else 86_400 + ask.ttl_seconds),
            static_summary=f"prefix {self.hint.prefix_key[:8]}",
        )
        async with _failing_open():
            return decode(Grant, await update_with_start(activity.client(), names.ASK, ask, start))
        return None

    async def settle(self, grant: Grant) -> None:
        async with _failing_open():
            await self.handle.signal(names.SETTLE, encode(grant))


@contextlib.asynccontextmanager
async def _failing_open() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            with cancellable():
                yield
    except (TimeoutError, TemporalError) as error:
        # The workflow closes when nobody is left to wait, so not finding it is no fault.
        if not (isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND):
            logger().warning("warmloop.prefix_uncoordinated", error=type(error).__name__)


class ColdStarts:
    """Lets one request write a cold prefix while the others wait for its response to begin."""

    def __init__(self) -> None:
        self._first: dict[str, asyncio.Event] = {}

    @contextlib.asynccontextmanager
    async def turn(self, shared: Shared | None) -> AsyncIterator[Callable[[], None]]:
        """Waits for this request's turn, and gives the function to call when its response begins."""
        if shared is None or _warm.get(shared.id):
            yield lambda: None
            return
        if first := self._first.get(shared.id):
            # One request of this worker asks for all of them.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(first.wait(), PATIENCE_SECONDS)
            yield lambda: None
            return
        begun = self._first[shared.id] = asyncio.Event()
        telling = None
        try:
            grant = await shared.ask(PrefixAsk(session=shared.call.session))
            if grant and grant.lead:
                telling = asyncio.create_task(self._tell(shared, begun))
            else:
                begun.set()
            yield begun.set
        finally:
            begun.set()
            del self._first[shared.id]
            if telling:
                await telling

    async def _tell(self, shared: Shared, begun: asyncio.Event) -> None:
        await begun.wait()
        await shared.settle(Grant())


@dataclass(slots=True)
class _Lease:
    grant: Grant
    sessions: set[str] = field(default_factory=set)


class StoredCaches:
    """Leases of uploaded prefixes. A worker asks the owning workflow only when its lease needs renewal."""

    def __init__(self) -> None:
        self._leases: Expiring[_Lease] = Expiring()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def lease(self, shared: Shared, store: PrefixStore, lost: str = "") -> tuple[Grant, Usage]:
        """The cache to refer to, or why there is none, and what this call has paid for storage."""
        lock, paid = self._locks.setdefault(shared.id, asyncio.Lock()), Usage()
        try:
            await asyncio.wait_for(lock.acquire(), PATIENCE_SECONDS)
        except TimeoutError:
            return Grant(refused="another request is still storing it"), paid
        try:
            ttl = (shared.hint.ttl_seconds or 0) / shared.call.clock_speed
            lease = self._leases.get(shared.id)
            if lease is None or (lease.grant.cache and lease.grant.cache.name == lost):
                lease = _Lease(Grant())
            if not lease.grant.serves(time.time(), ttl):
                grant = await shared.ask(PrefixAsk(session=shared.call.session, ttl_seconds=ttl, lost=lost))
                if grant and grant.lead:
                    grant, paid = await _renew(shared, store, grant)
                    await shared.settle(grant)
                if grant and grant.expires_at:
                    lease.grant = grant
                elif not lease.grant.cache:
                    lease.grant = Grant(
                        refused="its owner did not answer", expires_at=time.time() + WAIT_SECONDS
                    )
                self._leases.put(shared.id, lease, lease.grant.expires_at)
            if len(lease.sessions) < 2:
                lease.sessions.add(shared.call.session)
            return lease.grant, paid
        finally:
            lock.release()

    async def release(self, shared: Shared, store: PrefixStore) -> Usage:
        """Give up a cache that no other run has used. Returns the storage that will now not be billed."""
        lease = self._leases.get(shared.id)
        if lease and (lease.grant.refused or lease.sessions - {shared.call.session}):
            return Usage()
        async with _failing_open():
            ask = encode(PrefixAsk(session=shared.call.session))
            gone = decode(Grant, await shared.handle.execute_update(names.RELEASE, ask, result_type=RawValue))
            if gone.cache:
                self._leases.put(shared.id, _Lease(Grant()), 0)
                return _storage(shared, store, gone, since=time.time(), sign=-1)
        return Usage()


async def _renew(shared: Shared, store: PrefixStore, old: Grant) -> tuple[Grant, Usage]:
    ttl, speed, began = shared.hint.ttl_seconds or 0, shared.call.clock_speed, time.time()
    try:
        async with asyncio.timeout(RENEW_SECONDS - 2):
            if old.cache and old.expires_at > began:
                with contextlib.suppress(CacheLost):
                    await store.extend_prefix(old.cache.name, ttl)
                    grant = Grant(cache=old.cache, expires_at=began + ttl / speed)
                    return grant, _storage(shared, store, grant, since=old.expires_at)
            try:
                cache = await store.store_prefix(shared.request, shared.id, ttl)
            except TransientError:
                # Only the reply may have been lost. The second call finds that cache by its label.
                cache = await store.store_prefix(shared.request, shared.id, ttl)
    except (ProviderError, TimeoutError) as error:
        if old.cache and old.expires_at > time.time():
            return old.model_copy(update={"lead": False}), Usage()
        hold = OUTAGE_SECONDS if isinstance(error, TransientError | TimeoutError) else REFUSAL_SECONDS
        reason = scrub(str(error) or "the upload timed out", shared.provider.secrets())[:300]
        return Grant(refused=reason, expires_at=began + hold / speed), Usage()
    grant = Grant(cache=cache, expires_at=began + ttl / speed)
    return grant, _storage(shared, store, grant, since=began, created=True)


def _storage(
    shared: Shared, store: PrefixStore, grant: Grant, *, since: float, created: bool = False, sign: int = 1
) -> Usage:
    seconds = max(grant.expires_at - since, 0) * shared.call.clock_speed
    tokens = grant.cache.tokens if grant.cache else 0
    cost = store.storage_cost(shared.request.settings, tokens, seconds, created=created)
    return Usage() if cost is None else Usage(cost_usd=sign * cost, saved_usd=-sign * cost)
