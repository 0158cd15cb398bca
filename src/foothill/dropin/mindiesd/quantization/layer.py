"""Quantised stand-ins for `nn.Linear`, and the 8-bit float attention. The files hold weights as [out, in]."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch_npu
from mindiesd.quantization.files import LayerTensors, Weights
from mindiesd.quantization.timestep import TimestepManager, TimestepPolicyConfig
from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor, nn

from foothill.fused import diffusion  # noqa: F401 (it defines torch.ops.mindiesd)
from foothill.fused.dtypes import CARD_CODES, FLOAT4, narrow, pack_int4, scale_values
from foothill.runtime.internals import disable_dynamo

_npu = torch.ops.npu
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_FRACTAL_NZ = 29
_MX_GROUP = 32
_DUAL_GROUP = 512


class QuantLinear(nn.Module):
    """What the algorithms share. A subclass reads its tensors in `load`, and multiplies rows in `multiply`."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    mul_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weights: Weights | None = None,
        prefix: str | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        mul_scale: Tensor | None = None,
        use_nz: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        self.has_bias, self.use_nz = bias, use_nz
        self.keep(mul_scale=None if mul_scale is None else mul_scale.to(dtype))
        self.load(LayerTensors(weights, prefix), options)

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        raise NotImplementedError

    def multiply(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise RuntimeError(f"a layer of {self.in_features} input features got shape {list(x.shape)}")
        rows = x.reshape(-1, self.in_features).to(self.dtype)
        return self.multiply(rows).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, dtype={self.dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` and its kin move the tensors, but must not round the scales or widen the weights."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def keep(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def smoothed(self, rows: Tensor) -> Tensor:
        return rows if self.mul_scale is None else rows * self.mul_scale

    def formatted(self, weight: Tensor) -> Tensor:
        return torch_npu.npu_format_cast(weight.to("npu"), _FRACTAL_NZ) if self.use_nz else weight

    def read_bias(self, tensors: LayerTensors, dtype: torch.dtype) -> Tensor | None:
        if not self.has_bias and "bias" not in tensors:
            return None
        bias = tensors.shaped("bias", (self.out_features,), dtypes=_FLOATS)
        if not self.has_bias and bias.any():
            raise tensors.refuse("bias", "is not zero, but the model's layer has no bias")
        return bias.to(dtype) if self.has_bias else None

    def read_integers(self, tensors: LayerTensors, bits: int) -> Tensor:
        """The weight, as int8."""
        weight = tensors.shaped("weight", (self.out_features, self.in_features), dtypes=[torch.int8])
        if bits == 4 and (weight.min() < -8 or weight.max() > 7):
            raise tensors.refuse("weight", "must hold one 4-bit value in each int8, but has values outside [-8, 7]")
        if "weight_offset" in tensors and tensors.get("weight_offset").any():
            raise tensors.refuse("weight_offset", "is not zero, and MindIE-SD reads symmetric weights only")
        return weight

    def read_channel_scale(self, tensors: LayerTensors) -> Tensor:
        scale = tensors.per_channel("weight_scale", self.out_features, dtypes=_FLOATS)
        return scale.to(self.scale_dtype)

    @property
    def scale_dtype(self) -> torch.dtype:
        """The card's int8 operators take bfloat16 scales with bfloat16 values, and float32 ones with float16."""
        return torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32


def _packed_int4(tensors: LayerTensors, weight: Tensor) -> Tensor:
    if weight.shape[-1] % 8:
        raise tensors.refuse("weight", f"has a side of {weight.shape[-1]}, but 4-bit packing needs a multiple of 8")
    return pack_int4(weight.to(torch.int32).contiguous())


class WeightQuantLinear(QuantLinear):
    """8-bit weights, or 4-bit if `is_w4`, with a scale for each output or for each group of its inputs."""

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        if options.get("is_w4"):
            weight = self.formatted(_packed_int4(tensors, self.read_integers(tensors, 4).t()))
        else:
            weight = self.formatted(self.read_integers(tensors, 8)).t()
        groups = tensors.columns("weight_scale", self.out_features)
        if groups == 1:
            scale, self.group_size = tensors.per_channel("weight_scale", self.out_features, dtypes=_FLOATS), 0
        elif self.in_features % groups:
            raise tensors.refuse("weight_scale", f"has {groups} groups, which do not divide {self.in_features} inputs")
        else:
            scale = tensors.shaped("weight_scale", (self.out_features, groups), dtypes=_FLOATS).t().contiguous()
            self.group_size = self.in_features // groups
        bias = self.read_bias(tensors, torch.float32 if self.dtype == torch.bfloat16 else self.dtype)
        self.keep(weight=weight, weight_scale=scale.to(self.dtype), bias=bias)

    def multiply(self, rows: Tensor) -> Tensor:
        return _npu.npu_weight_quant_batchmatmul.default(
            self.smoothed(rows), self.weight, self.weight_scale, bias=self.bias, antiquant_group_size=self.group_size
        )


class W8A8QuantLinear(QuantLinear):
    """8-bit weights and activations. The activations' scale is calibrated, or found for each token if `is_dynamic`."""

    input_scale: Tensor
    input_offset: Tensor
    deq_scale: Tensor
    quant_bias: Tensor

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        self.is_dynamic = options.get("is_dynamic", False)
        self.keep(weight=self.formatted(self.read_integers(tensors, 8)).t())
        if self.is_dynamic:
            self.load_dynamic(tensors)
        else:
            self.load_static(tensors)
            self.keep(bias=None)  # it is part of quant_bias

    def load_dynamic(self, tensors: LayerTensors) -> None:
        self.keep(weight_scale=self.read_channel_scale(tensors), bias=self.read_bias(tensors, self.dtype))

    def load_static(self, tensors: LayerTensors, *steps: int) -> None:
        inputs, outputs = (*steps, self.in_features), (*steps, self.out_features)
        deq_scale = tensors.per_channel("deq_scale", *outputs, dtypes=(*_FLOATS, torch.int64, torch.uint64))
        self.keep(
            input_scale=tensors.per_channel("input_scale", *inputs, dtypes=_FLOATS).to(self.scale_dtype),
            input_offset=narrow(tensors.per_channel("input_offset", *inputs).float(), torch.int8),
            deq_scale=scale_values("deq_scale", deq_scale),
            quant_bias=tensors.shaped("quant_bias", outputs, dtypes=[torch.int32]),
        )

    def calibration(self) -> tuple[Tensor, ...] | None:
        """The static scales and offsets for this call, or None to find a scale for each token."""
        return None if self.is_dynamic else (self.input_scale, self.input_offset, self.deq_scale, self.quant_bias)

    def multiply(self, rows: Tensor) -> Tensor:
        matmul = _npu.npu_quant_matmul.default
        calibration = self.calibration()
        if calibration is None:
            x, scale = _npu.npu_dynamic_quant.default(self.smoothed(rows))
            return matmul(
                x, self.weight, self.weight_scale, pertoken_scale=scale, bias=self.bias, output_dtype=self.dtype
            )
        input_scale, input_offset, deq_scale, quant_bias = calibration
        x = _npu.npu_quantize.default(self.smoothed(rows), input_scale, input_offset, torch.qint8, -1)
        return matmul(x, self.weight, deq_scale, bias=quant_bias, output_dtype=self.dtype)


class W8A8TimeStepQuantLinear(W8A8QuantLinear):
    """Static in the steps that `timestep_config` names, each with its own calibration, and dynamic in the others."""

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        super().load(tensors, {"is_dynamic": True})
        self.timestep_config = options.get("timestep_config") or TimestepPolicyConfig()
        steps = tensors.columns("quant_bias", self.out_features)
        self.load_static(tensors, steps)
        TimestepManager.set_timestep_idx_max(steps)

    @disable_dynamo  # or each step would be compiled anew
    def calibration(self) -> tuple[Tensor, ...] | None:
        step = TimestepManager.get_timestep_idx()
        if step is None or self.timestep_config.get_strategy(step) == "dynamic":
            return None
        if not 0 <= step < len(self.quant_bias):
            raise ParametersInvalid(f"Static step {step}: the layer is calibrated for {len(self.quant_bias)} steps.")
        return tuple(part[step] for part in (self.input_scale, self.input_offset, self.deq_scale, self.quant_bias))


class W4A4QuantLinear(QuantLinear):
    """4-bit weights, and 4-bit activations with a scale for each token."""

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        self.keep(
            weight=self.formatted(_packed_int4(tensors, self.read_integers(tensors, 4))).t(),
            weight_scale=self.read_channel_scale(tensors),
            bias=self.read_bias(tensors, self.dtype),
        )

    def multiply(self, rows: Tensor) -> Tensor:
        x, scale = _npu.npu_dynamic_quant.default(self.smoothed(rows), dst_type=torch.quint4x2)
        return _npu.npu_quant_matmul.default(
            x, self.weight, self.weight_scale, pertoken_scale=scale, bias=self.bias, output_dtype=self.dtype
        )


class W8A8MXFP8QuantLinear(QuantLinear):
    """8-bit floats, with a power of two as the scale of every 32 inputs."""

    element = CARD_CODES["float8_e4m3fn"]
    packed_element: int | None = None  # for an element type that travels in uint8

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        groups = -(-self.in_features // _MX_GROUP)
        pairs = -(-groups // 2)
        shapes = (self.out_features, groups), (self.out_features, pairs * 2), (self.out_features, pairs, 2)
        scale = tensors.shaped("weight_scale", *shapes, dtypes=(torch.uint8, torch.float8_e8m0fnu))
        scale = scale.view(torch.uint8).flatten(1)
        self.keep(
            weight=self.formatted(self.read_weight(tensors)),
            weight_scale=nn.functional.pad(scale, (0, pairs * 2 - scale.shape[1])).unflatten(1, (pairs, 2)),
            bias=self.read_bias(tensors, torch.float32),
        )

    def read_weight(self, tensors: LayerTensors) -> Tensor:
        weight = tensors.shaped("weight", (self.out_features, self.in_features), dtypes=(torch.float8_e4m3fn, *_FLOATS))
        return narrow(weight.float(), torch.float8_e4m3fn)

    def multiply(self, rows: Tensor) -> Tensor:
        x, scale = _npu.npu_dynamic_mx_quant.default(self.smoothed(rows), dst_type=self.element)
        return _npu.npu_quant_matmul.default(
            x,
            self.weight.t(),
            self.weight_scale.transpose(0, 1),
            pertoken_scale=scale,
            bias=self.bias,
            output_dtype=self.dtype,
            x1_dtype=self.packed_element,
            x2_dtype=self.packed_element,
            pertoken_scale_dtype=CARD_CODES["float8_e8m0fnu"],
            scale_dtype=CARD_CODES["float8_e8m0fnu"],
            group_sizes=[1, 1, _MX_GROUP],
        )


class W4A4MXFP4QuantLinear(W8A8MXFP8QuantLinear):
    """4-bit floats, with a power of two as the scale of every 32 inputs."""

    element = packed_element = CARD_CODES["float4_e2m1fn_x2"]

    def read_weight(self, tensors: LayerTensors) -> Tensor:
        if self.in_features % 2:
            raise tensors.refuse("weight", f"has {self.in_features} inputs, but 4-bit packing needs an even number")
        if tensors.get("weight").dtype == torch.uint8:
            return tensors.shaped("weight", (self.out_features, self.in_features // 2))
        return narrow(super().read_weight(tensors).float(), FLOAT4)


class W4A4MXFP4DualQuantLinear(W4A4MXFP4QuantLinear):
    """MXFP4, with a further float32 scale for every 512 inputs."""

    weight_dual_scale: Tensor

    def load(self, tensors: LayerTensors, options: dict[str, Any]) -> None:
        super().load(tensors, options)
        shape = (self.out_features, -(-self.in_features // _DUAL_GROUP))
        self.keep(weight_dual_scale=tensors.shaped("weight_dual_scale", shape, dtypes=_FLOATS).float().t().contiguous())

    def multiply(self, rows: Tensor) -> Tensor:
        x, coarse, fine = _npu.npu_dynamic_dual_level_mx_quant.default(rows, smooth_scale=self.mul_scale)
        return _npu.npu_dual_level_quant_matmul.default(
            x,
            self.weight,
            coarse,
            self.weight_dual_scale,
            fine,
            self.weight_scale,
            bias=self.bias,
            output_dtype=self.dtype,
        )


class FP8RotateQuantFA(nn.Module):
    """Attention on 8-bit floats. Queries and keys are rotated first, which spreads their outliers."""

    q_rot: Tensor
    k_rot: Tensor

    def __init__(self, prefix: str | None = None, weights: Weights | None = None) -> None:
        super().__init__()
        tensors = LayerTensors(weights, prefix)
        for name in ("q_rot", "k_rot"):
            self.register_buffer(name, tensors.get(name, _FLOATS), persistent=False)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, layout: str = "BNSD") -> Tensor:
        if layout not in ("BNSD", "BSND"):
            raise ValueError(f"layout must be 'BNSD' or 'BSND', but got {layout!r}")
        operands = query @ self.q_rot.to(query.dtype), key @ self.k_rot.to(key.dtype), value
        q, k, v = (
            torch.ops.mindiesd.round_to_float8.default(x if layout == "BNSD" else x.transpose(1, 2), tokens)
            for x, tokens in zip(operands, (128, 256, 256), strict=True)
        )
        out = torch.ops.mindiesd.attention.default(q, k, v, "BNSD", q.shape[-1] ** -0.5)
        return out if layout == "BNSD" else out.transpose(1, 2)
