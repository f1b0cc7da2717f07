"""A remote client's event stream. It is read from history, so step events add nothing to it."""

import contextlib
from collections.abc import AsyncIterator

from warmloop.activities import events as about
from warmloop.activities.history import START, Item, Run, Unreadable
from warmloop.hooks import HookContext, HookEvent
from warmloop.records import names
from warmloop.records.calls import ModelCall, ModelResult, Recorded, TextBatch, ToolInvocation
from warmloop.records.run import Approvals, Submission


async def events(latest: Run) -> AsyncIterator[HookContext]:
    """From the oldest run that is kept until the newest closes."""
    narrator = _Narrator(latest.workflow_id)
    runs = await latest.lineage()
    for run in runs:
        async for item in run.forwards(follow=True):
            async for event in narrator.tell(item):
                yield event
        if run is runs[-1] and (following := await run.next_run()):
            runs.append(following)


class _Narrator:
    def __init__(self, run_id: str) -> None:
        self._run_id, self._agent, self._step = run_id, "", 0
        self._shown = (0, 0)
        """The step and attempt whose text is being given."""

    def _event(self, event: HookEvent, step: int, data: dict[str, object], attempt: int = 1) -> HookContext:
        return HookContext(event, self._run_id, self._agent, step, attempt, data)

    async def tell(self, item: Item) -> AsyncIterator[HookContext]:
        name, given, result = item.name, item.input, item.result
        if name == START and given:
            with contextlib.suppress(Unreadable):  # The run's own failure names the cause.
                self._agent = (await given.read(Submission)).agent
        elif name == names.MODEL and given:
            call = await given.read(ModelCall)
            self._step, self._shown = call.step, (0, 0) if result else (call.step, 0)
            if result:
                data = about.response_data(call, await result.read(ModelResult))
                yield self._event(HookEvent.LLM_RESPONSE, call.step, data)
                return
            if call.voids:
                yield self._event(HookEvent.LLM_RETRY, call.voids, {})
            yield self._event(HookEvent.LLM_REQUEST, call.step, about.request_data(call))
        elif name == names.TEXT and given:
            batch, (step, attempt) = await given.read(TextBatch), self._shown
            # An attempt that was given up for dead may still send some.
            if batch.step == step and batch.attempt >= attempt:
                if 0 < attempt < batch.attempt:
                    yield self._event(HookEvent.LLM_RETRY, step, {}, batch.attempt)
                self._shown = (step, batch.attempt)
                yield self._event(HookEvent.LLM_TEXT, step, {"text": batch.text}, batch.attempt)
        elif name == names.TOOL and result:
            yield self._event(
                HookEvent.TOOL_RESULT, self._step, about.tool_result_data((await result.read(Recorded)).entry)
            )
        elif name == names.TOOL and given:
            invocation = await given.read(ToolInvocation)
            yield self._event(HookEvent.TOOL_CALL, invocation.step, about.tool_call_data(invocation.call))
        elif name == names.ANNOUNCE and result:
            approvals = await result.read(Approvals)
            for pending in approvals.pending:
                yield self._event(HookEvent.APPROVAL, approvals.step, about.approval_data(pending))
