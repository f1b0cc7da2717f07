"""The small activities around a run: pinning, context, checkpoints and moving a transcript."""

import contextlib
from collections.abc import Iterator, Mapping

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from warmloop.activities import events
from warmloop.activities.history import Run
from warmloop.activities.hosted import Hosted, find_agent
from warmloop.activities.runtime import (
    heartbeats,
    own_handle,
    permanent,
    this_run,
    too_large_for_inline,
    upload,
)
from warmloop.activities.transcripts import TranscriptError, Transcripts
from warmloop.errors import ConfigError
from warmloop.hooks import HookContext, HookEvent
from warmloop.logs import scrub
from warmloop.providers.base import PrefixStore
from warmloop.records import names
from warmloop.records.base import Stored, clean
from warmloop.records.calls import ImportPage, Recorded, RunContext, RunRef
from warmloop.records.messages import user_message
from warmloop.records.plan import Pinned, PinRequest, Plan
from warmloop.records.prefix import PrefixOwner
from warmloop.records.run import Approvals
from warmloop.records.transcript import Definition, Parcel, chunk
from warmloop.records.wire import MAX_PAYLOAD_BYTES, decode, encode

MAX_CONTEXT_BYTES = 64_000
MAX_DEFINITION_BYTES = 6_000_000


@contextlib.contextmanager
def _user_code(agent: Hosted, what: str) -> Iterator[None]:
    """A user's function may fail for a moment, so it is tried again. Its message is scrubbed first."""
    try:
        yield
    except ConfigError as error:
        raise permanent(scrub(str(error), agent.secrets()), "ConfigError") from None
    except Exception as error:
        kind = type(error).__name__
        raise ApplicationError(scrub(f"{what} failed: {kind}: {error}", agent.secrets()), type=kind) from None


class SessionActivities:
    def __init__(self, agents: Mapping[str, Hosted], transcripts: Transcripts) -> None:
        self._agents, self._transcripts = agents, transcripts
        self._handed_over: dict[str, tuple[Plan, Definition]] = {}
        """The last definition that was too large for a local activity, so that it is rendered only once."""

    @activity.defn(name=names.PIN)
    async def pin(self, value: RawValue) -> RawValue:
        request, run = decode(PinRequest, value), this_run()
        agent = find_agent(self._agents, request.agent)
        with heartbeats():
            with _user_code(agent, f"Pinning agent {request.agent}"):
                handed_over = self._handed_over.pop(run.run_id, None)
                plan, definition = handed_over or await agent.pin(request)
                if (size := len(definition.compact())) > MAX_DEFINITION_BYTES:
                    raise ConfigError(
                        f"The system prompt and tools have {size:,} bytes, over {MAX_DEFINITION_BYTES:,}"
                    )
            own = definition.digest
            self._transcripts.keep_definition(run.workflow_id, definition, own)
            if size <= MAX_PAYLOAD_BYTES:
                return encode(Pinned(plan=plan, digest=own, definition=definition))
            if activity.info().is_local:
                self._handed_over = {run.run_id: (plan, definition)}
                raise too_large_for_inline()
            await upload(own_handle(), own, Parcel(definition=definition))
            return encode(Pinned(plan=plan, digest=own, definition=None))

    @activity.defn(name=names.CONTEXT)
    async def context(self, value: RawValue) -> RawValue:
        asked = decode(RunContext, value)
        agent = find_agent(self._agents, asked.agent)
        with _user_code(agent, "The context function"):
            text = clean(await agent.context(asked))
            if len(text.encode()) > MAX_CONTEXT_BYTES:
                raise ConfigError(f"The context function returned over {MAX_CONTEXT_BYTES:,} bytes")
        return encode(Recorded(entry=user_message(text) if text.strip() else None))

    @activity.defn(name=names.ANNOUNCE)
    async def announce(self, value: RawValue) -> RawValue:
        asked = decode(Approvals, value)
        for pending in asked.pending:
            data = events.approval_data(pending)
            context = HookContext(HookEvent.APPROVAL, pending.run_id, asked.agent, asked.step, data=data)
            await find_agent(self._agents, asked.agent).hooks.fire(context)
        return value

    @activity.defn(name=names.CHECKPOINT)
    async def checkpoint(self, value: RawValue) -> RawValue:
        """A local activity's result is the cheapest way to put the state in history."""
        run = this_run()
        if run.workflow_type == names.RUN:
            self._transcripts.forget(run.workflow_id)
        return value

    @activity.defn(name=names.RESTORE)
    async def restore(self, value: RawValue) -> RawValue:
        asked = decode(RunRef, value)
        checkpoint, _ = await (
            await Run.find(activity.client(), asked.workflow_id, asked.run_id)
        ).checkpoint()
        return encode(checkpoint)

    @activity.defn(name=names.IMPORT)
    async def import_page(self, value: RawValue) -> RawValue:
        page, run = decode(ImportPage, value), this_run()
        earlier = Run(run.client, run.workflow_id, page.run_id, run.workflow_type, run.task_queue)
        with heartbeats():
            try:
                found = await self._transcripts.load(earlier, page.prompt, page.loose)
            except TranscriptError as error:
                raise permanent(str(error), "TranscriptError") from None
        parcel = Parcel(definition=found.definition, chain=tuple(found.messages), loose=tuple(found.loose))
        return encode(chunk(page.run_id, parcel.compact(), page.index))

    @activity.defn(name=names.DELETE_CACHE)
    async def delete_cache(self, value: RawValue) -> RawValue:
        owner = decode(PrefixOwner, value)
        agent = find_agent(self._agents, owner.agent)
        with _user_code(agent, "Deleting the stored cache"):
            provider = agent.provider(owner.provider)
            if isinstance(provider, PrefixStore) and owner.grant.cache:
                await provider.delete_prefix(owner.grant.cache.name)
        return encode(Stored())
