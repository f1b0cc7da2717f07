"""Running one tool call. Whatever goes wrong in the tool becomes a result that the model can act on."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from temporalio import activity
from temporalio.common import RawValue

from warmloop.activities import events, telemetry
from warmloop.activities.hosted import Hosted, find_agent
from warmloop.activities.runtime import heartbeats, own_handle, this_run, too_large_for_inline, upload
from warmloop.activities.transcripts import Transcripts
from warmloop.hooks import HookContext, HookEvent
from warmloop.logs import logger, scrub
from warmloop.records import names
from warmloop.records.calls import Recorded, ToolInvocation
from warmloop.records.messages import Media, Message, tool_message
from warmloop.records.transcript import Parcel, ref
from warmloop.records.wire import MAX_PAYLOAD_BYTES, decode, encode
from warmloop.tools import ToolContext, ToolError

MAX_HANDED_OVER = 1_000


class ToolActivity:
    def __init__(self, agents: Mapping[str, Hosted], transcripts: Transcripts) -> None:
        self._agents, self._transcripts = agents, transcripts
        self._handed_over: OrderedDict[str, str] = OrderedDict()
        """The digests of inline results that were too large, so that the tool need not run again."""

    @activity.defn(name=names.TOOL)
    async def run(self, value: RawValue) -> RawValue:
        invocation, workflow_id = decode(ToolInvocation, value), this_run().workflow_id
        with heartbeats():
            message = self._transcripts.kept(workflow_id, self._handed_over.pop(invocation.key, ""))
            message = message or await self._result(invocation, workflow_id)
            link = self._transcripts.keep(workflow_id, message)
            if activity.info().is_local and link.size > (invocation.inline_room or 0):
                self._handed_over[invocation.key] = link.digest
                if len(self._handed_over) > MAX_HANDED_OVER:
                    self._handed_over.popitem(last=False)
                raise too_large_for_inline()
            if link.size <= MAX_PAYLOAD_BYTES:
                return encode(Recorded(entry=message))
            await upload(own_handle(), link.digest, Parcel(loose=(message,)))
            return encode(Recorded(entry=link))

    async def _result(self, invocation: ToolInvocation, workflow_id: str) -> Message:
        call, attempt = invocation.call, activity.info().attempt
        agent = find_agent(self._agents, invocation.agent)
        about = (workflow_id, invocation.agent, invocation.step, attempt)
        await agent.hooks.fire(HookContext(HookEvent.TOOL_CALL, *about, events.tool_call_data(call)))
        context = ToolContext(invocation.key, workflow_id, call.id, attempt, invocation.metadata)
        with telemetry.tool_span(invocation) as span:
            try:
                parts, failed = await _invoke(agent, invocation, context), False
            except Exception as error:
                said = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
                parts, failed = [scrub(said, agent.secrets())], True
                span.fail(error)
                logger().warning(
                    "warmloop.tool_failed", run_id=workflow_id, tool=call.name, error=type(error).__name__
                )
        message = tool_message(call.id, call.name, parts, is_error=failed, max_text=invocation.max_text)
        if (size := ref(message).size) > invocation.room:
            note = f"The tool ran, but its result has {size:,} bytes and only {invocation.room:,} fit."
            message = tool_message(call.id, call.name, [note], is_error=True)
        await agent.hooks.fire(HookContext(HookEvent.TOOL_RESULT, *about, events.tool_result_data(message)))
        return message


async def _invoke(agent: Hosted, invocation: ToolInvocation, context: ToolContext) -> Sequence[str | Media]:
    limit = asyncio.timeout(invocation.timeout)
    try:
        async with limit:
            # The run has pinned its tools, but their code is this worker's.
            tool = await agent.find_tool(invocation.call.name)
            if tool is None:
                raise ToolError(f"The tool {invocation.call.name} no longer exists. Go on without it.")
            if tool.rule.approval and not invocation.approved:
                raise ToolError("Not run: this tool now needs an approval, which this run cannot ask for.")
            if context.attempt > 1 and not tool.rule.idempotent:
                raise ToolError("The worker stopped while this tool ran: outcome unknown.")
            return await tool.invoke(invocation.call.arguments, context)
    except TimeoutError:
        if not limit.expired():
            raise
        raise ToolError(
            f"Timed out after {invocation.timeout:g} s: outcome unknown. It may still take effect."
        ) from None
