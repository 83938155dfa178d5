"""The bodies of the routes that change weights. They are SGLang's and vLLM's, less all that is pickled."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from sangam.cluster.weights.messages import Backend, JoinTrainer, TensorInfo
from sangam.core.errors import RequestError
from sangam.text.checks import quote

_Name = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]
_Size = Annotated[int, Field(ge=0, lt=2**31)]


class AdminBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())


B = TypeVar("B", bound=AdminBody)


def read_admin_body(kind: type[B], fields: Mapping[str, Any]) -> B:
    """A null is the same as a field left out."""
    try:
        return kind.model_validate(_without_nulls(fields))
    except ValidationError as error:
        fault = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        param = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            hint = ": nothing that is pickled is accepted" if "ipc" in param or "serial" in param else ""
            raise RequestError(
                f"{quote(param)} is not supported{hint}", None, "unsupported_parameter"
            ) from None
        raise RequestError(f"`{param}`: {fault['msg']}", param) from None


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


class FinishBody(AdminBody):
    weight_version: SkipValidation[str | int | None] = None  # the ledger checks it, as it does for Python


class DiskBody(FinishBody):
    model_path: _Name
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    keep_pause: bool = False
    flush_cache: bool = True  # it is flushed either way, since old KV would mix two versions


class _InitInfo(AdminBody):
    master_address: _Name
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1, le=2**16)
    world_size: int = Field(ge=2, le=2**16)
    backend: Backend | None = None
    timeout: float = Field(120, ge=0.1, le=600)
    packed: Literal[False] = False


class InitBody(AdminBody):
    init_info: _InitInfo

    def rpc(self) -> JoinTrainer:
        info = self.init_info
        address, place = (info.master_address, info.master_port), (info.rank_offset, info.world_size)
        return JoinTrainer(*address, *place, info.backend, info.timeout)


class StartBody(AdminBody):
    is_checkpoint_format: Literal[True] = True


class _UpdateInfo(StartBody):
    names: list[_Name] = Field(min_length=1)
    dtype_names: list[_Name]
    shapes: list[Annotated[list[_Size], Field(max_length=8)]]
    packed: Literal[False] = False


class UpdateBody(AdminBody):
    update_info: _UpdateInfo

    def tensors(self) -> list[TensorInfo]:
        info = self.update_info
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise RequestError("`names`, `dtype_names` and `shapes` must be equally long", "update_info")
        return list(map(TensorInfo, info.names, info.dtype_names, info.shapes))
