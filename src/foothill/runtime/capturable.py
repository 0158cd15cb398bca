"""Which steps of a tape a CUDA graph can hold. A capture that fails cannot be undone, so this lists what is safe."""

import torch

from foothill.runtime.backing import lacks_kernel
from foothill.runtime.internals import packet_name, schema_of
from foothill.runtime.schemas import draws, in_order, leaves
from foothill.runtime.tape import AtenCall, View

# With all their tensors on the GPU, these neither wait for it nor copy from the host. So do pointwise operators.
_OPERATORS = frozenset(
    """
    launch_triton
    mm addmm bmm baddbmm mv addmv convolution convolution_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    copy _to_copy clone cat stack constant_pad_nd flip roll repeat tril triu slice_backward select_backward
    empty empty_like empty_strided new_empty zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full
    scalar_tensor arange zero fill
    embedding index index_select gather scatter
    sum mean amax amin max min argmax argmin any all var var_mean linalg_vector_norm cumsum topk
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    gelu gelu_backward silu silu_backward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    pixel_shuffle pixel_unshuffle avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    """.split()  # noqa: SIM905
)
_READ_A_VALUE = ("aten::masked_fill.Tensor", "aten::masked_fill_.Tensor")
_TAKE_NUMBERS_AS_TENSORS = ("add", "sub", "mul", "div")


def is_capturable(step: AtenCall) -> bool:
    op, name = step.op, packet_name(step.op).removesuffix("_")
    values = in_order(op, step.args, step.kwargs)
    if step.on_device or op.namespace not in ("aten", "foothill") or lacks_kernel(op.name()):
        return False
    # A graph would repeat the numbers that it drew when it was captured.
    if draws(op, values) or op.name() in _READ_A_VALUE or torch.Tag.data_dependent_output in op.tags:
        return False
    for argument, value in zip(schema_of(op).arguments, values, strict=True):
        is_number = isinstance(argument.type, torch.TensorType) and not isinstance(value, View | None)
        if is_number and name not in _TAKE_NUMBERS_AS_TENSORS:
            return False
    if any(isinstance(value, torch.Tensor) for value in leaves(values)):
        return False
    if name == "index" and any(view and view.dtype in (torch.bool, torch.uint8) for view in values[1]):
        return False
    return name in _OPERATORS or torch.Tag.pointwise in op.tags
