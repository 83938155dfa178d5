"""The OpenAPI description of the routes, made from the models that check requests and describe responses."""

import functools
from typing import Any, Literal, NotRequired

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import WithDefaultSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

import sangam
from sangam.protocol.errors import AnthropicErrorBody, ErrorBody, is_anthropic
from sangam.protocol.formats import COUNTED_FORMATS, FORMATS, TokenCount
from sangam.protocol.likelihood import LIKELIHOOD, LikelihoodBody, LikelihoodResponse
from sangam.protocol.models import ModelCard, ModelList
from sangam.protocol.tokens import Detokenize, Detokenized, TokenizeChat, Tokenized, TokenizeText
from sangam.validation.checked import adapter_of
from sangam.validation.foreign import IGNORED, NEUTRAL

Schema = dict[str, Any]

_REFUSALS = {
    "400": "A bad request.",
    "401": "The API key is missing or wrong.",
    "404": "An unknown model.",
    "413": "The body is too large.",
    "429": "The queue is full.",
    "default": "The server could not answer.",
}
_FOREIGN_FIELDS: dict[str, Schema] = {name: {"description": "Has no effect."} for name in sorted(IGNORED)} | {
    name: {"enum": list(values), "description": "Unsupported, but for the values that do nothing."}
    for name, values in NEUTRAL.items()
}


class _Health(TypedDict):
    status: Literal["ok"]


class _WorkerStatus(TypedDict):
    role: str
    state: str
    pids: list[int]
    free_pages: int
    total_pages: int
    free_window_pages: int
    total_window_pages: int


class _LinkStatus(TypedDict):
    sender: int
    receiver: int
    rank: int
    transport: str | None
    failures: dict[str, str]


class _ClusterStatus(TypedDict):
    pending: int
    active: int
    workers: list[_WorkerStatus]
    kv_links: list[_LinkStatus]
    weight_version: NotRequired[str]  # these two once it has started
    fingerprint: NotRequired[str]


@functools.cache
def describe_api(*model_names: str) -> dict[str, Any]:
    served = {"type": "string", "enum": list(model_names)}

    def request(kind: type, others: Schema | None = None) -> Schema:
        schema: Schema = _schema_of(kind)
        return schema | {"properties": (others or {}) | schema["properties"] | {"model": served}}

    paths = {}
    for route, kind in FORMATS.items():
        body = request(kind.body_type, _FOREIGN_FIELDS)
        paths[route] = _post(kind.summary, body, kind.whole_type, route)
        stream = _stream(kind.chunk_type, kind.names_events, kind.ends_with_done)
        paths[route]["post"]["responses"]["200"]["content"]["text/event-stream"] = {"schema": stream}
    for route, counted in COUNTED_FORMATS.items():
        body = request(counted, _FOREIGN_FIELDS)
        paths[route] = _post("Count the tokens of a request's prompt.", body, TokenCount, route)
    tokenize = {"oneOf": [request(TokenizeText), request(TokenizeChat)]}
    name = {"name": "model", "in": "path", "required": True, "schema": served}
    paths |= {
        LIKELIHOOD: _post(
            "Score a continuation.", request(LikelihoodBody, _FOREIGN_FIELDS), LikelihoodResponse
        ),
        "/tokenize": _post("Text or a chat to token ids.", tokenize, Tokenized),
        "/detokenize": _post("Token ids to text.", request(Detokenize), Detokenized),
        "/v1/models": {"get": _operation("List the served model and its adapters.", ModelList)},
        "/v1/models/{model}": {
            "get": _operation("Describe the served model or an adapter.", ModelCard),
            "parameters": [name],
        },
        "/health": {"get": _operation("Whether the server can answer.", _Health) | {"security": []}},
        "/live": {"get": _operation("Whether the process works.", dict[str, str]) | {"security": []}},
        "/version": {"get": _operation("Sangam's version.", dict[Literal["version"], str])},
        "/cluster": {"get": _operation("The queue and the workers.", _ClusterStatus)},
        "/metrics": {"get": _operation("Prometheus metrics.", str, "text/plain")},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sangam", "version": sangam.__version__},
        "paths": paths,
        "security": [{}, {"apiKey": []}, {"apiKeyHeader": []}],
        "components": {
            "schemas": {"Error": _schema_of(ErrorBody), "AnthropicError": _schema_of(AnthropicErrorBody)},
            "securitySchemes": {
                "apiKey": {"type": "http", "scheme": "bearer"},
                "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(summary: str, response: Any, media_type: str = "application/json", route: str = "") -> Schema:
    shape = "AnthropicError" if is_anthropic(route) else "Error"
    error = {"application/json": {"schema": {"$ref": f"#/components/schemas/{shape}"}}}
    responses = {status: {"description": cause, "content": error} for status, cause in _REFUSALS.items()}
    success = {"description": "Success.", "content": {media_type: {"schema": _schema_of(response)}}}
    return {"summary": summary, "responses": {"200": success, **responses}}


def _post(summary: str, body: Schema, response: Any, route: str = "") -> dict[str, Any]:
    operation = _operation(summary, response, route=route)
    operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return {"post": operation}


def _stream(event: Any, named: bool, done: bool) -> Schema:
    meaning = (
        "JSON of this schema" + ("" if named else " or an Error" + ", and at the end [DONE]" * done) + "."
    )
    fields = {"data": {"type": "string", "description": meaning, "x-json-schema": _schema_of(event)}}
    if named:
        fields["event"] = {"type": "string", "description": "The `type` of the data."}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _schema_of(kind: Any) -> Any:
    """A JSON schema that stands alone: without references, and without the names of our classes."""
    schema = adapter_of(kind).json_schema(schema_generator=_WithoutNullDefaults)
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(inlined, node)) if isinstance(node, list) else node
        target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (target | node).items() if key not in ("$ref", "title")}

    return inlined(schema)


class _WithoutNullDefaults(GenerateJsonSchema):
    """Null is the same as a field left out, so no field needs to list it."""

    def default_schema(self, schema: WithDefaultSchema) -> Schema:
        inner = schema["schema"]
        return self.generate_inner(inner["schema"] if inner["type"] == "nullable" else inner)
