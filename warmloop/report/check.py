"""Before a deploy: is each agent's prefix the same in every process, and what do open runs still need?"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from pydantic import BaseModel

from warmloop.activities.history import START, Run
from warmloop.agent import Agent
from warmloop.client import Client
from warmloop.connection import translated
from warmloop.errors import ConfigError, RunNotFound
from warmloop.hosting import HostedAgent, family
from warmloop.providers import PROVIDERS, infer_provider, make_provider
from warmloop.records import names
from warmloop.records.plan import Pinned, PinRequest, Plan
from warmloop.records.run import Checkpoint, Submission
from warmloop.report.difference import first_difference
from warmloop.report.offline import placeholder_keys


class Build(BaseModel):
    """What one process pinned, for an agent and its sub-agents."""

    agents: dict[str, Pinned]


@contextlib.contextmanager
def keyless() -> Iterator[str]:
    """Gives the provider of an agent that names none: the one with a real key, or else the first."""
    default = PROVIDERS[0]
    with contextlib.suppress(ConfigError):
        default = infer_provider(None)
    with placeholder_keys():
        yield default


async def build(
    agent: Agent, default: str, guard: Callable[[str], contextlib.AbstractContextManager[None]]
) -> Build:
    """Pin as a worker would. `guard` puts an error in the user's code into words."""
    pins = {}
    for name, member in family([agent]).items():
        named = member.provider or member.config.provider or member.config.model
        with guard(f"build the prefix of agent {name}"):
            hosted = HostedAgent(member, None if named else make_provider(default))
            try:
                plan, definition = await hosted.pin(PinRequest(agent=name))
            finally:
                for resource in hosted.resources():
                    await resource.aclose()
        pins[name] = Pinned(plan=plan, digest=definition.digest, definition=definition)
    return Build(agents=pins)


def findings(builds: Sequence[Build]) -> Iterator[tuple[str, str]]:
    """Each is `ok`, `warning` or `FAILED`, with a sentence."""
    first, *others = builds
    for name, pinned in first.agents.items():
        plan = pinned.plan
        if any(name not in other.agents for other in others):
            yield "FAILED", f"{name}: another process has no agent of this name"
            continue
        twins = (other.agents[name].definition for other in others)
        differences = (first_difference(pinned.definition, t) for t in twins if t and pinned.definition)
        if difference := next(filter(None, differences), None):
            yield "FAILED", f"{name}: the prefix differs between processes: {difference}"
            continue
        size = f"about {plan.prefix_tokens:,} tokens"
        yield "ok", f"{name}: key {plan.prefix_key[:8]} on {plan.model} in every process, {size}"
        if plan.policy is None:
            yield "warning", f"{name}: caching is off (prompt_cache is None)"
        elif plan.prefix_tokens < (minimum := plan.traits.min_cache_tokens):
            later = "until its history fills the rest" if plan.policy.cache_history else "at all"
            yield (
                "warning",
                f"{name}: the prefix is probably below the model's minimum of {minimum:,} tokens, "
                f"so a run is not cached {later}",
            )


async def stranded(client: Client, now: Build) -> AsyncIterator[str]:
    """Open runs that offer the model a tool that this code could not run."""
    async for status in client.runs(running=True):
        if status.agent not in ("", *now.agents):
            continue
        with contextlib.suppress(RunNotFound), translated(status.id):
            plan = await _plan(await client.find(status.id))
            if plan is None or plan.agent not in now.agents:
                continue
            tools = now.agents[plan.agent].plan.tools
            gone = [
                name
                for name, rule in plan.tools.items()
                if (rule.agent not in now.agents if rule.agent else name not in tools or tools[name].agent)
            ]
            if gone:
                yield f"{plan.agent}: open run {status.id} has tools that this code lacks: {', '.join(gone)}"


async def _plan(run: Run) -> Plan | None:
    async for item in run.backwards():
        if item.name == names.PIN and item.result:
            return (await item.result.read(Pinned)).plan
        if item.name == names.CHECKPOINT and item.result:
            state = (await item.result.read(Checkpoint)).state
            return state.plan if state else None
        if item.name == START and item.input:
            state = (await item.input.read(Submission)).state
            return state.plan if state else None
    return None
