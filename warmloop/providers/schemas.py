"""JSON Schemas in the forms that vendors take."""

from collections.abc import Iterator
from functools import lru_cache

from warmloop.providers.base import Request
from warmloop.providers.wire import Json, loads
from warmloop.records.model import ToolSpec

_UNIONS = ("anyOf", "oneOf")
_NOT_STRICT = {"allOf", "not", "if", "prefixItems", "patternProperties", "propertyNames"}
# Constraints that a strict form drops. The engine still checks the answer against the whole schema.
_IGNORED = ("default", "discriminator", "examples", "uniqueItems", "contentEncoding", "contentMediaType")
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}


def declaration(tool: ToolSpec, key: str) -> Json:
    """A tool, with its schema under `key`. Vendors want `type` and `properties` even with no argument."""
    schema = loads(tool.parameters)
    schema.setdefault("type", "object")
    schema.setdefault("properties", {})
    return {"name": tool.name, "description": tool.description, key: schema}


def system_prompt(request: Request, *, enforced: bool) -> str:
    """A schema that the vendor cannot enforce is asked for in words, from the first request on."""
    schema = request.settings.output_schema
    system = request.system if request.system.strip() else ""
    if enforced or not schema:
        return system
    return f"{system}\n\nGive your final answer as JSON alone, matching this JSON Schema:\n{schema}".lstrip(
        "\n"
    )


def is_closed(schema: Json) -> bool:
    """Whether a strict form means the same. It would turn a map into an empty object, and has no "any"."""
    return all(
        node.keys() & {"type", "$ref", "enum", "const", *_UNIONS}
        and not node.keys() & _NOT_STRICT
        and (node.get("type") != "object" or ("properties" in node and not node.get("additionalProperties")))
        for node in _nodes(schema)
    )


def is_recursive(schema: Json) -> bool:
    uses = {
        f"#/$defs/{name}": {node["$ref"] for node in _nodes(body) if "$ref" in node}
        for name, body in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        uses = {name: used for name, used in uses.items() if name not in leaves}
    return bool(uses) or any(node.get("$ref") == "#" for node in _nodes(schema))


@lru_cache(maxsize=256)
def openai_format(text: str) -> Json | None:
    """`name`, `schema` and `strict`, or `None` when the answer is not an object. Callers must not edit it."""
    schema = loads(text or "{}")
    if root := schema.pop("$ref", None):
        schema |= loads(text).get("$defs", {}).get(root.rpartition("/")[2], {})
    if schema.get("type") != "object":
        return None
    strict = is_closed(schema)
    for node in list(_nodes(schema)) if strict else ():
        _tighten(node)
    return {"name": "answer", "schema": schema, "strict": strict}


def _tighten(node: Json) -> None:
    for key in [key for key in node if key != "$ref"] if "$ref" in node else _IGNORED:
        node.pop(key, None)
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "properties" in node:
        node.update(required=list(node["properties"]), additionalProperties=False)


def _nodes(schema: object) -> Iterator[Json]:
    """A schema and every schema inside it. `true` stands for the schema that allows anything."""
    node = schema if isinstance(schema, dict) else {}
    yield node
    children = [*node.get("$defs", {}).values(), *node.get("properties", {}).values()]
    children += [child for union in _UNIONS for child in node.get(union, ())]
    for child in [*children, node["items"]] if "items" in node else children:
        yield from _nodes(child)
