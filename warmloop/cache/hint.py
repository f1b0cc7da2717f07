"""Deciding what is stable: the prefix key, the tenant's tag and each request's hint."""

import hashlib
from collections.abc import Iterable

from pydantic_core import to_json

from warmloop.records.base import digest
from warmloop.records.hint import PromptCacheHint
from warmloop.records.run import State
from warmloop.records.transcript import Definition


def tenant_of(*salts: str) -> str:
    """A secret that stands for these salts from here on, so that they are never sent."""
    return digest(to_json(["tenant", *salts])) if any(salts) else ""


def tagged(system: str, tenant: str) -> str:
    """Most caches are keyed by content alone, so only different leading bytes separate tenants."""
    return f"[ref:{digest('tag', tenant)[:16]}]\n\n{system}" if tenant else system


def prefix_key(definition: Definition, tenant: str) -> str:
    # JSON keeps the parts apart: no two different definitions give the same bytes.
    parts = [definition.settings.model, definition.system, definition.tools, tenant]
    return hashlib.sha256(to_json(parts)).hexdigest()


def head_breakpoints(definition: Definition, tenant: str) -> tuple[str, ...]:
    # Tools come before the tenant's tag, so an entry for them alone would be shared.
    wanted = {"tools": definition.tools and not tenant, "system": definition.system}
    return tuple(name for name, present in wanted.items() if present)


def build_hint(state: State, counts: Iterable[int]) -> PromptCacheHint | None:
    """The hint for a request in which the prefixes of these many messages are stable."""
    plan = state.plan
    if plan.policy is None:
        return None
    ends = sorted({count - 1 for count in counts if count}) if plan.policy.cache_history else []
    return PromptCacheHint(
        prefix_key=plan.prefix_key,
        breakpoints=(*plan.head_breakpoints, *(f"message:{index}" for index in ends)),
        ttl_seconds=state.ttl_seconds,
        tenant=plan.tenant,
        omit=state.omit,
        stored=_stored_is_cheaper(state),
    )


def _stored_is_cheaper(state: State) -> bool:
    """A stored cache turns implicit caching off, so all history is paid for again at every step.

    Leaving it costs one miss on the prefix. Once history has cost a quarter of that, the run has shown
    itself to be a long one, and the rest of it is cheaper on implicit caching.
    """
    plan = state.plan
    worth_storing = plan.traits.stores_prefix and state.ttl_seconds is not None and plan.head_breakpoints
    return bool(worth_storing) and state.resent_tokens <= plan.prefix_tokens / 4
