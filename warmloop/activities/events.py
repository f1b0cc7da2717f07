"""What hooks and streams are told. Workers and remote clients build it from the same records."""

from typing import Any

from warmloop.records.calls import ModelCall, ModelResult
from warmloop.records.messages import Message, ToolCall
from warmloop.records.run import PendingApproval
from warmloop.records.transcript import Entry


def request_data(call: ModelCall) -> dict[str, Any]:
    hint = call.cache
    return {"prefix_key": hint.prefix_key if hint else None, "cache": hint, "purpose": call.purpose}


def response_data(call: ModelCall, result: ModelResult) -> dict[str, Any]:
    return request_data(call) | {
        "usage": result.usage,
        "stop": result.stop,
        "text": result.message.text,
        "tool_calls": result.message.tool_calls,
        "fate": result.cache,
    }


def tool_call_data(call: ToolCall) -> dict[str, Any]:
    return {"tool": call.name, "call_id": call.id, "arguments": call.arguments}


def tool_result_data(entry: Entry | None) -> dict[str, Any]:
    """A result that is too large for a payload is given without its text."""
    message = entry if isinstance(entry, Message) else Message(role="tool")
    return {
        "tool": message.name,
        "call_id": message.call_id,
        "text": message.text,
        "is_error": message.is_error,
    }


def approval_data(pending: PendingApproval) -> dict[str, Any]:
    return pending.model_dump()
