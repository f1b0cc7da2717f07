"""Token, cost and miss counters on Temporal's metrics runtime. Counters hold whole numbers only."""

from temporalio import workflow

from warmloop.cache.diagnosis import diagnose
from warmloop.records.calls import ModelCall, ModelResult
from warmloop.records.plan import Plan
from warmloop.records.run import LastRequest


def count(plan: Plan, call: ModelCall, result: ModelResult, last: LastRequest | None) -> None:
    """Count one result. `last` is the state's as it was when the call was scheduled."""
    if workflow.unsafe.is_replaying():
        return
    meter, usage = workflow.metric_meter(), result.billed

    def add(name: str, amount: float, **labels: str) -> None:
        counter = meter.create_counter(f"warmloop_{name}")
        # A refund of storage is negative, and a counter cannot fall.
        counter.add(max(round(amount), 0), {"agent": plan.agent, "model": plan.model, **labels})

    add("calls", 1, purpose=call.purpose)
    add("tokens", usage.cache_read_input_tokens, kind="read")
    add("tokens", usage.cache_creation_input_tokens, kind="written")
    add("tokens", usage.uncached_input_tokens, kind="uncached")
    add("tokens", usage.output_tokens, kind="output")
    if usage.cost_usd is not None:
        add("cost_microdollars", usage.cost_usd * 1e6)
    if miss := diagnose(plan, call, result, last, min(result.started_at, workflow.time())):
        add("misses", 1, cause=miss.cause.value)
        add("missed_tokens", miss.tokens, cause=miss.cause.value)
        if miss.usd is not None:
            add("missed_microdollars", miss.usd * 1e6, cause=miss.cause.value)
