"""Tools from typed functions."""

import asyncio
import contextvars
import inspect
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    get_type_hints,
    overload,
    runtime_checkable,
)

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from warmloop.errors import ConfigError
from warmloop.records.base import explain
from warmloop.records.messages import Media
from warmloop.records.model import ToolSpec
from warmloop.records.plan import ToolRule

P = ParamSpec("P")
T = TypeVar("T")

# What every vendor accepts.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Given to a tool's parameter of this type, which the model does not see."""

    idempotency_key: str
    """The same on every attempt at this call, and on no other call."""
    run_id: str
    call_id: str
    attempt: int
    metadata: Mapping[str, Any]


class ToolError(Exception):
    """Raise it in a tool to give the model this message as an error result."""


class Tool(Protocol):
    """What the engine needs of a tool."""

    @property
    def spec(self) -> ToolSpec: ...
    @property
    def rule(self) -> ToolRule: ...
    async def invoke(self, arguments: str, context: ToolContext) -> Sequence[str | Media]: ...


@runtime_checkable
class Toolset(Protocol):
    """Tools that have to be asked for, such as an MCP server's."""

    async def list_tools(self) -> Sequence[Tool]: ...
    async def find_tool(self, name: str) -> Tool | None: ...
    async def aclose(self) -> None: ...
    def secrets(self) -> Sequence[str]: ...


def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(
            f"{what} name {name!r} must be 1 to 64 letters, digits, _ or -, and start with a letter"
        )
    return name


def make_rule(
    name: str, *, idempotent: bool | None, inline: bool = False, approval: bool, timeout: float | None
) -> ToolRule:
    if inline and idempotent is False:
        raise ConfigError(f"Tool {name} is inline, so a crash may run it again: it must be idempotent")
    if timeout is not None and not 0 < timeout < 365 * 86_400:
        raise ConfigError(f"Tool {name} needs a timeout in seconds, above 0 and under a year, not {timeout}")
    return ToolRule(idempotent=bool(idempotent or inline), inline=inline, approval=approval, timeout=timeout)


class FunctionTool(Generic[P, T]):
    """A function with its schema. It can still be called as before."""

    def __init__(self, function: Callable[P, T], name: str, description: str | None, rule: ToolRule) -> None:
        self.function, self.rule = function, rule
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        described = {param.arg_name: param.description for param in doc.params}
        try:
            self._arguments, self._context_name = _arguments_model(function, described)
            schema = self._arguments.model_json_schema(schema_generator=_NoTitles)
        except (PydanticUserError, NameError, TypeError) as error:
            raise ConfigError(f"Tool {name} has a parameter that JSON cannot describe: {error}") from None
        schema.pop("title")
        self.spec = ToolSpec(
            name=name,
            description=(doc.description or "").strip() if description is None else description,
            parameters=json.dumps(schema, ensure_ascii=False, separators=(",", ":")),
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(*args, **kwargs)

    async def invoke(self, arguments: str, context: ToolContext) -> Sequence[str | Media]:
        try:
            parsed = self._arguments.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            raise ToolError(f"Bad arguments: {explain(error)}") from None
        values = {
            str(field.alias): getattr(parsed, key) for key, field in self._arguments.model_fields.items()
        }
        if self._context_name:
            values[self._context_name] = context
        return _content(await call(self.function, **values))


@overload
def tool(function: Callable[P, T], /) -> FunctionTool[P, T]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool | None = None,
    inline: bool = False,
    approval: bool = False,
    timeout: float | None = None,
) -> Callable[[Callable[P, T]], FunctionTool[P, T]]: ...
def tool(
    function: Callable[P, T] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool | None = None,
    inline: bool = False,
    approval: bool = False,
    timeout: float | None = None,
) -> FunctionTool[P, T] | Callable[[Callable[P, T]], FunctionTool[P, T]]:
    """Make a tool of a typed function. Its docstring is what the model reads.

    Args:
        idempotent: A crash may run it again. Otherwise it never runs twice.
        inline: Run a quick, idempotent tool as a local activity.
        approval: Wait for a person's decision before each call.
        timeout: In seconds. The default is `Limits.tool_timeout`.
    """

    def decorate(function: Callable[P, T]) -> FunctionTool[P, T]:
        if not callable(function):
            raise ConfigError(f"A tool is a function, an Agent or an MCP server, not {function!r}")
        known_as = check_name(name or getattr(function, "__name__", ""), "The tool")
        rule = make_rule(known_as, idempotent=idempotent, inline=inline, approval=approval, timeout=timeout)
        return FunctionTool(function, known_as, description, rule)

    return decorate if function is None else decorate(function)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function without blocking the worker's loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    done: Future[Any] = Future()

    def work() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(function(*args, **kwargs))
            except BaseException as error:
                done.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    # A thread cannot be stopped. One that hangs must neither fill a pool nor keep the process alive.
    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    value = await asyncio.wrap_future(done)
    return await value if inspect.isawaitable(value) else value


class _NoTitles(GenerateJsonSchema):
    """Titles repeat the names, and every request would pay for them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _arguments_model(
    function: Callable[..., Any], described: Mapping[str, str | None]
) -> tuple[type[BaseModel], str]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    context_name = ""
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = hints.get(parameter.name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter} cannot be passed by name")
        if kind is ToolContext:
            context_name = parameter.name
            continue
        # By alias, since names such as `json` or `_id` cannot be a model's fields.
        text = described.get(parameter.name)
        named = Field(alias=parameter.name, description=text) if text else Field(alias=parameter.name)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"p{index}"] = (Annotated[kind, named], default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields), context_name


def _content(value: Any) -> list[str | Media]:
    if isinstance(value, str | Media):
        return [value]
    if isinstance(value, bytes | bytearray):
        return [value.decode(errors="replace")]
    if isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
        return [part for item in value for part in _content(item)]
    try:
        return [to_json(value, fallback=str).decode()]
    except ValueError:
        # The tool has had its effect, so a result that is not valid JSON text is still a result.
        return [repr(value)]
