"""What the card lacks, operator by operator. A name stands for all overloads, and for the in-place form."""

from typing import NamedTuple

import torch

_DOUBLE = (torch.float64,)
_COMPLEX = (torch.complex64, torch.complex128)
_DISABLED = "Ascend/pytorch: test/unsupported_test_cases/disabled_tests_type.json"
_KERNELS = "Ascend/op-plugin: op_plugin/ops/opapi/"


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


class Lack(NamedTuple):
    operators: str
    dtypes: tuple[torch.dtype, ...]  # of the first tensor
    evidence: tuple[str, ...]


LACKS = (
    Lack("repeat_interleave", (*_DOUBLE, *_COMPLEX), ("huggingface/diffusers#10428", "huggingface/diffusers#10820")),
    Lack("mm bmm addmm baddbmm matmul linear", _DOUBLE, ("flagos-ai/Torch-FL#135",)),
    Lack("sort", _DOUBLE, (_KERNELS + "SortKernelNpuOpApi.cpp",)),
    Lack("upsample_bilinear2d", _DOUBLE, (_KERNELS + "UpsampleBilinear2dKernelNpuOpApi.cpp",)),
    Lack("expm1", (*_DOUBLE, *_COMPLEX), ("sgl-project/sglang#29011",)),
    Lack("max.dim", _DOUBLE, (_DISABLED,)),
    Lack("index", (torch.complex64,), ("vllm-project/vllm-omni#4911", "vllm-project/vllm#49669")),
    Lack("gather", _COMPLEX, ("vllm-project/vllm-omni#6571",)),
    Lack("normal", (torch.complex32,), ("flagos-ai/FlagGems#3267", _DISABLED)),
    Lack("addcmul", (torch.int16,), (_DISABLED,)),
    Lack("neg", (torch.int16, torch.uint8), ("flagos-ai/Torch-FL#135",)),
    Lack("add random", (torch.uint64,), ("Ascend/pytorch#158",)),
    Lack("zero", (torch.uint64,), ("vllm-project/vllm-ascend: vllm_ascend/patch/worker/patch_mamba_utils.py",)),
)

# The documentation leaves float64 out for these, and their float64 tests are disabled.
DOUBTFUL_IN_FLOAT64 = _names("""
    amin celu convolution dot erfinv gelu hardsigmoid log_sigmoid_forward mish mv native_batch_norm native_group_norm
    native_layer_norm relu silu softplus tanh threshold trunc
""")

ONLY_ON_950 = ("_scaled_mm", "npu_dual_level_quant_matmul")
NOT_ON_950 = (
    "npu_fusion_attention_grad_v3",
    "npu_fusion_attention_v3",
    "npu_incre_flash_attention",
    "npu_prompt_flash_attention",
)

# torch has a CPU kernel for these, and neither torch_npu nor op-plugin registers any overload of them.
CPU_FALLBACKS = _names("""
    _cholesky_solve_helper _dirichlet_grad _int_mm _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet
    _linalg_solve_ex _logcumsumexp _sample_dirichlet _standard_gamma _standard_gamma_grad binomial cauchy cholesky
    cholesky_inverse copysign digamma fmax fmin fractional_max_pool2d fractional_max_pool2d_backward
    fractional_max_pool3d fractional_max_pool3d_backward frexp geometric geqrf heaviside histogram huber_loss
    huber_loss_backward hypot i0 igamma igammac index_reduce lcm lgamma linalg_cholesky_ex linalg_eig
    linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu
    linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp log_normal logcumsumexp lu_unpack mode multi_margin_loss
    multi_margin_loss_backward mvlgamma nextafter ormqr poisson polygamma segment_reduce special_airy_ai
    special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_entr special_erfcx special_i0e
    special_i1 special_i1e special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri special_xlog1py special_zeta
""")

# torch builds these from other operators, but the card has kernels for them. Rules see the whole, and not the pieces.
SEEN_WHOLE = (
    "argsort",
    "argsort.stable",
    "cdist",
    "contiguous",
    "inverse",
    "linalg_cholesky",
    "repeat_interleave.self_Tensor",
    "repeat_interleave.self_int",
    "slogdet",
)
