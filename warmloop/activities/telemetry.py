"""Logs, counters and spans. None of them holds a prompt, an argument or a result."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from temporalio import activity

from warmloop.logs import logger
from warmloop.records.calls import ModelCall, ModelResult, ToolInvocation
from warmloop.records.model import Settings

_GENAI_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini"}


@dataclass(frozen=True, slots=True)
class Span:
    """An OpenTelemetry span, or nothing when that extra is not installed."""

    inner: Any = None

    def set(self, attributes: Mapping[str, Any]) -> None:
        if self.inner is not None:
            self.inner.set_attributes(attributes)

    def fail(self, error: BaseException) -> None:
        """By type alone: the message may quote a prompt."""
        if self.inner is not None:
            from opentelemetry.trace import StatusCode

            self.inner.set_attribute("error.type", type(error).__name__)
            self.inner.set_status(StatusCode.ERROR)


@functools.cache
def _trace() -> Any:
    if importlib.util.find_spec("opentelemetry") is None:
        return None
    from opentelemetry import trace

    return trace


@functools.cache
def _tracer() -> Any:
    return _trace().get_tracer("warmloop")


@contextlib.contextmanager
def _span(name: str, kind: str, agent: str, attributes: Mapping[str, Any]) -> Iterator[Span]:
    if _trace() is None:
        yield Span()
        return
    common = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": activity.info().workflow_id}
    with _tracer().start_as_current_span(
        name,
        kind=_trace().SpanKind[kind],
        attributes={**common, **attributes},
        record_exception=False,
        set_status_on_exception=False,
    ) as inner:
        span = Span(inner)
        try:
            yield span
        except Exception as error:
            span.fail(error)
            raise


def model_span(call: ModelCall, settings: Settings) -> contextlib.AbstractContextManager[Span]:
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _GENAI_PROVIDERS.get(settings.provider, settings.provider),
        "gen_ai.request.model": settings.model,
        "warmloop.purpose": call.purpose,
        "warmloop.prefix_key": call.cache.prefix_key if call.cache else "",
    }
    return _span(f"chat {settings.model}", "CLIENT", call.agent, attributes)


def tool_span(invocation: ToolInvocation) -> contextlib.AbstractContextManager[Span]:
    call = invocation.call
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
    }
    return _span(f"execute_tool {call.name}", "INTERNAL", invocation.agent, attributes)


def record_reply(span: Span, call: ModelCall, settings: Settings, result: ModelResult) -> None:
    usage = result.usage
    span.set(
        {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation_input_tokens,
            "gen_ai.response.finish_reasons": [result.stop],
        }
    )
    logger().info(
        "warmloop.usage",
        run_id=activity.info().workflow_id,
        agent=call.agent,
        step=call.step,
        purpose=call.purpose,
        model=settings.model,
        prefix_key=call.cache.prefix_key if call.cache else None,
        input_tokens=usage.input_tokens,
        cache_read_input_tokens=usage.cache_read_input_tokens,
        cache_creation_input_tokens=usage.cache_creation_input_tokens,
        output_tokens=usage.output_tokens,
        cost_usd=result.billed.cost_usd,
    )
