"""Keeping the last request's cache entry alive through a wait, on a durable timer."""

from temporalio import workflow
from temporalio.exceptions import FailureError

from warmloop.cache.planner import ping_limit
from warmloop.records.pauses import Wait
from warmloop.records.run import LastRequest
from warmloop.workflows.model import Model
from warmloop.workflows.steps import now, wait

# A ping that starts later than this before the entry ends may arrive after it, and pay for a write.
LATEST_SECONDS = 2


class KeepAlive:
    """One timer serves all of a run's waits, so a quick step starts and cancels none."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._due: float | None = None

    def start(self, wait: Wait) -> None:
        if last := self.model.state.last:
            last.wait = wait
            self._plan(last)

    def stop(self) -> None:
        self._due = None

    def _plan(self, last: LastRequest) -> None:
        plan = self.model.state.plan
        cached = last.usage.cached_input_tokens
        wanted = plan.policy and plan.policy.keep_alive and cached and last.lifetime_seconds
        life = ((last.lifetime_seconds or 0) - plan.limits.ping_margin) / plan.limits.clock_speed
        self._due = last.touched_at + life if wanted else None

    async def run(self) -> None:
        while True:
            await workflow.wait_condition(lambda: self._due is not None)
            if (due := self._due) is not None and due > now():
                await self._sleep(due)
            elif due is not None and (last := self.model.state.last):
                renewed = await self._ping(last, due)
                # A step may have ended this wait meanwhile, and begun another.
                if self._due == due:
                    self.stop()
                    if renewed:
                        self._plan(last)

    async def _sleep(self, due: float) -> None:
        await wait(lambda: self._due is not None and self._due < due, due - now(), "keep-alive")

    async def _ping(self, last: LastRequest, due: float) -> bool:
        state, plan, started_at = self.model.state, self.model.state.plan, now()
        tier = plan.traits.tier(last.lifetime_seconds)
        cached, uncached = last.usage.cached_input_tokens, last.usage.uncached_input_tokens
        slack = due + (plan.limits.ping_margin - LATEST_SECONDS) / plan.limits.clock_speed - started_at
        if not (tier and last.wait and last.call.cache) or slack <= 0 or state.allowance().spent:
            return False
        if last.pings >= ping_limit(plan.traits, tier, cached, last.wait, state.pauses, uncached):
            return False
        call = last.call.model_copy(
            update={
                "purpose": "ping",
                "prompt": last.call.prompt.at(state.cursor.base),
                "cache": last.call.cache.model_copy(update={"omit": state.omit}),
                # A raised limit can raise the thinking budget, which the ping was not priced for.
                "max_output_tokens": None,
                "publish_text": False,
                "voids": 0,
                "retry_for": slack,
            }
        )
        try:
            result = await self.model.send(call)
        except FailureError:
            return False
        last.pings += 1
        last.touched_at = started_at
        usage = result.usage
        return (
            bool(usage.cache_read_input_tokens)
            and usage.cache_creation_input_tokens <= plan.traits.slack_tokens
        )
