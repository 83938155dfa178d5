"""The tensors of compressed-tensors, and of the FP8 and ModelOpt formats, which differ from it in names."""

import torch
from torch import Tensor

from sangam.kernels.packed.codes import Codes, Kind, Scheme
from sangam.models.quantization.config import WeightRule
from sangam.models.quantization.projection import FLOATS, StoredProjection, ceil_div, unpack

_ONE_NUMBER: tuple[list[int], ...] = ([], [1], [1, 1])
_ZEROS = "weight_zero_point"


class ScaledProjection(StoredProjection):
    """FP8 or integer weights, with a scale for the tensor, or for each output, group or block."""

    PARTS = frozenset(
        {
            "weight",
            "weight_packed",
            "weight_shape",
            "weight_g_idx",
            "weight_scale",
            "weight_scale_inv",
            _ZEROS,
        }
    )

    def inspect(self) -> Scheme:
        self._weight = self._either("weight", "weight_packed")
        self._scale = self._either("weight_scale", "weight_scale_inv")  # which multiplies too
        kind = self._kind()
        rules, scale_dtype = self.rules(self._weight, kind), self.dtype(self._scale, *FLOATS)
        self._rows, group = self._block(rules)
        zeros = kind != "fp8" and (self.has(_ZEROS) or not any(rule.symmetric for rule in rules))
        if zeros:
            grid = self.shape(self._scale)
            if self.dtype(_ZEROS, "I8", "I32") == "I32":
                grid = [ceil_div(self.outputs * Scheme(kind).bits, 32), ceil_div(self.inputs, group)]
            self.shape(_ZEROS, grid)
        return self.grouped_scheme(kind, group, scale_dtype, zeros, "weight_g_idx")

    def read(self, device: torch.device | str) -> Codes:
        if self.has("weight_shape") and self.tensor("weight_shape").tolist() != [self.outputs, self.inputs]:
            raise self.error("weight_shape", f"is not {[self.outputs, self.inputs]}")
        zeros = None
        if self.scheme.zeros:
            zeros = self.tensor(_ZEROS, device)
            if zeros.dtype == torch.int32:
                zeros = unpack(zeros.T, self.scheme.bits).T[: self.outputs]
            else:
                zeros = self._for_each_output(self._offset(_ZEROS, zeros))
        elif self.has(_ZEROS) and self.tensor(_ZEROS).float().any():
            raise self.error(_ZEROS, "is not zero, which is not supported for FP8 weights")
        weight = self.tensor(self._weight, device)
        if weight.dtype == torch.int32:
            codes = unpack(weight, self.scheme.bits)
        else:
            codes = weight.view(torch.uint8) if self.scheme.kind == "fp8" else self._offset("weight", weight)
        return self.codes(codes, self._for_each_output(self.tensor(self._scale, device)), zeros)

    def _either(self, usual: str, other: str) -> str:
        if self.has(usual) and self.has(other):
            raise self.error(other, f"stands beside a {usual}, and only one can be right")
        return other if self.has(other) else usual

    def _kind(self) -> Kind:
        if self._weight == "weight_packed":
            return self.packed_kind("weight_packed", axis=1)
        dtype = self.dtype("weight", "F8_E4M3", "I8")
        self.shape("weight", [self.outputs, self.inputs])
        if dtype == "F8_E4M3":
            return "fp8"
        # Where the config has both widths, 4-bit values are also right as 8-bit ones.
        kinds = {rule.kind for rule in self.config.rules}
        return "int4" if "int4" in kinds and "int8" not in kinds else "int8"

    def _block(self, rules: list[WeightRule]) -> tuple[int, int]:
        """How many outputs and how many inputs share a scale."""
        shape = self.shape(self._scale)
        if shape in _ONE_NUMBER and (len(shape) < 2 or all(rule.rows == 1 for rule in rules)):
            return self.outputs, self.inputs
        if shape == [self.outputs]:
            return 1, self.inputs
        groups = [1, *shape][-1]
        grids = {rule: [ceil_div(self.outputs, rule.rows), groups] for rule in rules}
        self.shape(self._scale, *grids.values())
        fitting = [rule for rule in rules if grids[rule] == shape]
        if len({min(rule.rows, self.outputs) for rule in fitting}) > 1:
            raise self.error(self._scale, "fits blocks of more than one size in quantization_config")
        if fitting[0].rows > 1:
            columns = [ceil_div(self.inputs, rule.group or self.inputs) for rule in fitting]
            self.shape(self._scale, *([shape[0], count] for count in columns))
        return fitting[0].rows, self.group_size(self._scale, groups, fitting)

    def _for_each_output(self, grid: Tensor) -> Tensor:
        grid = grid.reshape(ceil_div(self.outputs, self._rows), -1)
        return grid.repeat_interleave(min(self._rows, self.outputs), dim=0)[: self.outputs]

    def _offset(self, part: str, signed: Tensor) -> Tensor:
        """Two's complement values, moved up by half their range as packed ones are."""
        codes: Tensor = signed.view(torch.uint8) + 2 ** (self.scheme.bits - 1)
        if self.scheme.bits == 4 and codes.max() > 15:
            raise self.error(part, "has values that do not fit 4 bits")
        return codes


class Nvfp4Projection(StoredProjection):
    """compressed-tensors' NVFP4: two weights in a byte, FP8 scales, and a global scale that divides."""

    WEIGHT, GLOBAL_SCALE = "weight_packed", "weight_global_scale"
    PARTS = frozenset({WEIGHT, "weight_scale", GLOBAL_SCALE})

    def inspect(self) -> Scheme:
        self.rules(self.WEIGHT, "fp4")
        self.expect(self.WEIGHT, "U8", [self.outputs, ceil_div(self.inputs, 2)])
        self.expect("weight_scale", "F8_E4M3", [self.outputs, ceil_div(self.inputs, 16)])
        self.dtype(self.GLOBAL_SCALE, *FLOATS)
        self.shape(self.GLOBAL_SCALE, *_ONE_NUMBER)
        return Scheme("fp4", 16, torch.float8_e4m3fn)

    def read(self, device: torch.device | str) -> Codes:
        row_scales = torch.full((self.outputs,), self._factor(), dtype=torch.float32, device=device)
        codes = unpack(self.tensor(self.WEIGHT, device), 4)[:, : self.inputs].contiguous()
        return Codes(self.scheme, codes, self.tensor("weight_scale", device), row_scales=row_scales)

    def _factor(self) -> float:
        global_scale: float = self.tensor(self.GLOBAL_SCALE).item()
        if abs(global_scale) < torch.finfo(torch.float32).tiny:
            raise self.error(self.GLOBAL_SCALE, "is zero, and the weights are divided by it")
        return 1 / global_scale


class ModelOptNvfp4Projection(Nvfp4Projection):
    """The same codes under ModelOpt's names, with a global scale that multiplies."""

    WEIGHT, GLOBAL_SCALE = "weight", "weight_scale_2"
    PARTS = frozenset({WEIGHT, "weight_scale", GLOBAL_SCALE})

    def _factor(self) -> float:
        return self.tensor(self.GLOBAL_SCALE).item()
