"""Requests in and replies out of a provider, in the form that the engine relies on."""

from collections.abc import Sequence

from warmloop.activities.transcripts import Transcript
from warmloop.providers.base import Reply, Request
from warmloop.providers.errors import UnusableReply
from warmloop.records.base import clean
from warmloop.records.calls import ModelCall
from warmloop.records.messages import Message, ToolCall, user_message


def build_request(call: ModelCall, transcript: Transcript) -> Request:
    definition, settings = transcript.definition, transcript.definition.settings
    if call.max_output_tokens:
        settings = settings.model_copy(update={"max_output_tokens": call.max_output_tokens})
    if call.purpose == "summary":
        # A summary forced into the answer's schema would lose what it is meant to keep.
        settings = settings.model_copy(update={"output_schema": ""})
    return Request(
        settings=settings,
        system=definition.system,
        tools=definition.tools,
        messages=transcript.as_sent(call.prompt.unsigned),
        tail=call.tail,
        session=call.session,
        ping=call.purpose == "ping",
        forbid_tools=call.forbid_tools,
    )


def message_to_record(call: ModelCall, request: Request, reply: Reply) -> Message:
    message = reply.message
    if call.purpose == "summary":
        usable = message.text.strip() and not message.tool_calls
        text = clean(f"This is a summary of the conversation so far.\n\n{message.text}")
        return user_message(text) if usable else Message(role="user")
    if call.purpose == "ping":
        return Message(role="assistant")
    if reply.stop == "tool_use" and not message.tool_calls:
        raise UnusableReply("The model stopped to call a tool but named none", usage=reply.usage)
    content = tuple(clean(part) if isinstance(part, str) else part for part in message.content)
    calls = _with_unique_ids(message.tool_calls, request.messages, call.step)
    return message.model_copy(update={"content": content, "tool_calls": calls})


def _with_unique_ids(
    calls: Sequence[ToolCall], earlier: Sequence[Message], step: int
) -> tuple[ToolCall, ...]:
    taken = {message.call_id for message in earlier} | {""} if calls else set()
    unique = []
    for index, call in enumerate(calls):
        call_id = call.id
        while call_id in taken:
            call_id = f"{call_id or 'call'}_{step}_{index}"
        taken.add(call_id)
        unique.append(ToolCall(id=call_id, name=clean(call.name), arguments=clean(call.arguments)))
    return tuple(unique)
