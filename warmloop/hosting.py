"""An agent as a worker holds it: with its provider and tool servers, ready to be pinned."""

import inspect
import json
from collections.abc import Iterable, Sequence

from pydantic import ValidationError
from pydantic_core import from_json

from warmloop import tools
from warmloop.agent import Agent, SubAgent, check_unique
from warmloop.cache.hint import head_breakpoints, prefix_key, tagged, tenant_of
from warmloop.errors import ConfigError
from warmloop.providers import infer_provider, make_provider
from warmloop.providers.base import LLMProvider
from warmloop.records.base import clean, digest, explain
from warmloop.records.calls import RunContext
from warmloop.records.hint import PromptCachePolicy
from warmloop.records.model import Settings, Traits
from warmloop.records.plan import PinRequest, Plan
from warmloop.records.transcript import Definition

COMPACT_AT = 0.8


def family(agents: Iterable[Agent]) -> dict[str, Agent]:
    """These agents and all their sub-agents, by name."""
    found: dict[str, Agent] = {}
    waiting = list(agents)
    for agent in waiting:
        if not isinstance(agent, Agent):
            raise ConfigError(f"Expected an Agent, not {type(agent).__name__}")
        if agent.name not in found:
            waiting += [item.agent for item in agent.tools if isinstance(item, SubAgent)]
        if found.setdefault(agent.name, agent) is not agent:
            raise ConfigError(f"Two different agents are named {agent.name!r}")
    return found


class HostedAgent:
    def __init__(self, agent: Agent, provider: LLMProvider | None = None) -> None:
        config = agent.config
        self.agent, self.hooks = agent, agent.hooks
        self._current = (
            provider
            or agent.provider
            or make_provider(
                config.provider or infer_provider(config.model),
                base_url=config.base_url,
                headers=config.headers,
            )
        )
        self._providers = {self._current.name: self._current}
        self._functions = {item.spec.name: item for item in agent.tools if not isinstance(item, SubAgent)}
        self.settings, self.traits = self._settings()

    def _settings(self) -> tuple[Settings, Traits]:
        config, kind = self.agent.config, self.agent.output_type
        model = config.model or self._current.default_model
        if not model and self.agent.provider is None:
            raise ConfigError(
                f"Agent {self.agent.name} needs a model, as {self._current.name} has no default"
            )
        settings = Settings(
            provider=self._current.name,
            model=model,
            model_family=config.model_family or "",
            max_output_tokens=config.max_output_tokens,
            reasoning_effort=config.reasoning_effort or "",
            extra_body=json.dumps(dict(config.extra_body)) if config.extra_body else "",
            output_schema=json.dumps(kind.model_json_schema(), ensure_ascii=False) if kind else "",
            chain_responses=config.chain_responses,
            key_shards=config.key_shards,
            prices=config.prices,
        )
        traits = self._current.traits(settings)
        limit = config.max_output_tokens or traits.default_output_tokens
        return settings.model_copy(update={"max_output_tokens": limit}), traits

    def provider(self, name: str) -> LLMProvider:
        """An open run keeps the vendor that it started on, even if the agent has moved to another."""
        if name not in self._providers:
            self._providers[name] = make_provider(name)
        return self._providers[name]

    async def pin(self, request: PinRequest) -> tuple[Plan, Definition]:
        agent, config = self.agent, self.agent.config
        budget = config.budget.tighter(request.budget)
        if budget.usd is not None:
            self._check_prices()
        everything: list[tools.Tool | SubAgent] = [*agent.tools, *await self._listed()]
        check_unique(agent.name, [item.spec.name for item in everything])
        tenant = tenant_of(config.prompt_cache.key_salt if config.prompt_cache else "", request.tenant)
        definition = Definition(
            settings=self.settings,
            system=tagged(await self._system_prompt(), tenant),
            tools=tuple(item.spec for item in everything),
        )
        key, settings = prefix_key(definition, tenant), self.settings
        plan = Plan(
            asked=request,
            model=settings.model,
            prefix_key=key,
            binding=digest(
                key, settings.provider, settings.reasoning_effort, settings.output_schema, settings.extra_body
            ),
            prefix_tokens=len(definition.compact()) // 4,
            head_breakpoints=head_breakpoints(definition, tenant),
            policy=self._policy(),
            tenant=tenant,
            traits=self.traits,
            limits=config.limits,
            max_steps=config.max_steps,
            budget=budget,
            tools={item.spec.name: item.rule for item in everything},
            compact_at=self._compact_at(),
            fixed_output_limit=config.max_output_tokens is not None,
            has_context=agent.context is not None,
            structured=agent.output_type is not None,
        )
        return plan, definition

    def _check_prices(self) -> None:
        for agent in family([self.agent]).values():
            hosted = self if agent is self.agent else HostedAgent(agent)
            if hosted.traits.input_price is None:
                raise ConfigError(
                    f"A budget in dollars needs a price, and none is known for {hosted.settings.model!r} "
                    f"(agent {agent.name}). Set AgentConfig(prices=), or budget in tokens"
                )

    async def _system_prompt(self) -> str:
        source = self.agent.config.system_prompt
        text = source if isinstance(source, str) else await tools.call(source)
        if not isinstance(text, str):
            raise ConfigError(f"The system_prompt function must return text, not {type(text).__name__}")
        return clean(text) if text.strip() else ""

    async def _listed(self) -> list[tools.Tool]:
        """Sorted, as a server may list them in another order each time."""
        listed = [item for toolset in self.agent.toolsets for item in await toolset.list_tools()]
        return sorted(listed, key=lambda item: item.spec.name)

    def _policy(self) -> PromptCachePolicy | None:
        policy = self.agent.config.prompt_cache
        if policy is None:
            return None
        return policy.model_copy(
            update={"key_salt": "", "ttl_seconds": policy.ttl_seconds or self._current.default_ttl_seconds}
        )

    def _compact_at(self) -> int | None:
        config, window = self.agent.config, self.traits.context_window or 0
        if not config.compaction:
            return None
        beside_output = max(window - (self.settings.max_output_tokens or 0), window // 2)
        return config.compact_at_tokens or min(int(window * COMPACT_AT), beside_output)

    async def find_tool(self, name: str) -> tools.Tool | None:
        if name in self._functions:
            return self._functions[name]
        for toolset in self.agent.toolsets:
            if found := await toolset.find_tool(name):
                return found
        return None

    async def context(self, run: RunContext) -> str:
        function = self.agent.context
        if function is None:
            return ""
        text = await tools.call(function, *([run] if inspect.signature(function).parameters else []))
        if text is not None and not isinstance(text, str):
            raise ConfigError(f"The context function must return text, not {type(text).__name__}")
        return text or ""

    def check_output(self, text: str) -> str:
        try:
            from_json(text, allow_inf_nan=False)
            if self.agent.output_type:
                self.agent.output_type.model_validate_json(text)
        except ValidationError as error:
            return explain(error)
        except Exception as error:  # The user's own validators may raise anything.
            return f"{type(error).__name__}: {error}"[:500]
        return ""

    def secrets(self) -> Sequence[str]:
        return [secret for holder in self.resources() for secret in holder.secrets()]

    def resources(self) -> list[LLMProvider | tools.Toolset]:
        return [*self._providers.values(), *self.agent.toolsets]
