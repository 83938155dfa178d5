"""`checked`: frozen dataclasses whose fields pydantic validates, and whose errors are `RequestError`s."""

import dataclasses
import functools
import re
from numbers import Integral, Real
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, GetPydanticSchema, TypeAdapter, ValidationError, with_config
from pydantic_core import ArgsKwargs, ErrorDetails, PydanticCustomError, core_schema

from sangam.core.errors import RequestError
from sangam.text.checks import quote
from sangam.validation.foreign import without_foreign

T = TypeVar("T")

# The part of a fault's path that an error gives as its `param`. Clients match on it, so it must not change.
_PARAM = re.compile(
    r"messages\[\d+\](\.\w+(\[\d+\])?)?|tools\[\d+\](\.function\.description)?"
    r"|response_format\.json_schema(\.\w+)?|(stream_options|structured_outputs)\.\w+|\w+"
)


def _plain_number(value: object) -> int | float:
    """Left alone, pydantic takes "8" and True as numbers or, if strict, refuses 8.0 and NumPy's numbers."""
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise PydanticCustomError("number_type", "Input should be a number")
    if isinstance(value, int | Integral):
        return int(value)
    number = float(value)
    return int(number) if 2**63 <= number < 2**64 else number  # a seed may be so large, and pydantic balks


Int = Annotated[int, BeforeValidator(_plain_number)]
Float = Annotated[float, BeforeValidator(_plain_number)]


def optional(help: str, *, flag: bool = False, **limits: float) -> Any:
    """A field that may be left out. `limits` are pydantic's, such as `ge`. `flag` gives it a flag."""
    return dataclasses.field(
        default=None, metadata={"help": help, "description": help, "flag": flag, **limits}
    )


def expecting(what: str) -> GetPydanticSchema:
    """An annotation that reports any fault within a value as the one error "must be `what`"."""
    return GetPydanticSchema(
        lambda kind, handler: core_schema.custom_error_schema(
            handler(kind), "expected", custom_error_message=f"Input should be {what}"
        )
    )


def checked_as(kind: Any) -> GetPydanticSchema:
    """An annotation that validates by `kind`, so that type checkers can be shown a plainer type."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


@dataclass_transform(kw_only_default=True, frozen_default=True)
def checked(cls: type[T]) -> type[T]:
    """Make a dataclass that validates its keyword arguments. None is the same as a field left out."""
    made: Any = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    with_config(ConfigDict(allow_inf_nan=False))(made)

    @functools.wraps(made.__init__)
    def validate(self: T, /, **fields: Any) -> None:
        arguments = ArgsKwargs((), without_foreign(fields, made.__dataclass_fields__))
        try:
            adapter_of(made).validator.validate_python(arguments, self_instance=self)
        except ValidationError as error:
            raise _as_request_error(error.errors(include_url=False)[0]) from None

    made.__init__ = validate
    return cls


@functools.cache
def adapter_of(kind: Any) -> TypeAdapter[Any]:
    """Built on first use, since that takes tens of milliseconds."""
    return TypeAdapter(kind)


def _as_request_error(fault: ErrorDetails) -> RequestError:
    if isinstance(own := fault.get("ctx", {}).get("error"), RequestError):
        return own
    place = fault["loc"]
    match fault["type"]:
        case "missing":
            complaint = "is required"
        case "extra_forbidden":
            place, complaint = place[:-1], f"takes no key {quote(place[-1])}"
        case "unsupported":
            complaint = f"cannot be read, since {fault['msg']}"
        case "string_unicode":
            complaint = "is not valid Unicode: it has a lone surrogate"
        case _:
            rule = re.sub(r"^\w+ should| after validation.*", "", fault["msg"])
            complaint = f"must{rule}, not {quote(fault['input'])}"
    # What is neither an index nor a name is the tag of a union's member.
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" * step.isidentifier() for step in place)
    path = "".join(steps)[1:]
    param = _PARAM.match(path)
    return RequestError(f"`{path}` {complaint}", param and param[0])
