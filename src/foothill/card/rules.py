"""The rules, as data. docs/rules.md is generated from them."""

import enum
from dataclasses import dataclass

from foothill.card.chips import CHIPS

EVERY_CHIP = tuple(CHIPS)
A2_AND_A3 = ("a2", "a3")
_BAD_PARAMETER = "EZ1001, 161002"
_UNSUPPORTED = "ERR01007 OPS feature not supported"


class Action(enum.Enum):
    RAISE = "raises"
    WARN = "warns once"


@dataclass(frozen=True)
class Rule:
    name: str
    behaviour: str  # what the card does
    fix: str
    evidence: tuple[str, ...]  # a thread as "owner/repository#number", or a file as "owner/repository: path"
    chips: tuple[str, ...] = EVERY_CHIP
    code: str | None = None  # the card's own error code
    action: Action = Action.RAISE

    def __post_init__(self) -> None:
        RULES[self.name] = self


RULES: dict[str, Rule] = {}


def named(name: str) -> Rule:
    if name not in RULES:
        raise ValueError(f"there is no card rule named {name!r}: the rules are {', '.join(RULES)}")
    return RULES[name]


DOUBLE_CAST = Rule(
    "double-cast",
    "A cast to float64 that names no device, such as `.double()`, gives float32. Transfers and factories keep float64.",
    "Compute in float32, or cast on the host with `.cpu().double()`.",
    ("Ascend/pytorch: torch_npu/csrc/aten/common/ToKernelNpu.cpp", "safetensors/safetensors#661"),
    action=Action.WARN,
)
OPERATOR_DTYPE = Rule(
    "operator-dtype",
    "Each operator has its own list of types, and refuses the rest.",
    "Use float32 for float64, int64 for another integer, and `torch.view_as_real` for a complex tensor.",
    ("huggingface/diffusers#10428", "vllm-project/vllm-omni#4911"),
    A2_AND_A3,
    _BAD_PARAMETER,
)
DOUBTFUL_DTYPE = Rule(
    "doubtful-dtype",
    "The operator's documented types leave this one out, and torch_npu disables its tests with it. That is no proof: "
    "some releases accept types that both sources deny.",
    "Use float32, or try the call on a card.",
    (
        "Ascend/pytorch: docs/zh/api/native_api/pytorch_2-13-0",
        "Ascend/pytorch: test/unsupported_test_cases/.pytorch-disabled-tests.json",
    ),
    A2_AND_A3,
    action=Action.WARN,
)
NO_BFLOAT16 = Rule(
    "no-bfloat16",
    "The chip holds and copies bfloat16 bytes, but can neither convert them nor compute with them.",
    "Convert on the host, as in `weight.half().to('npu')`, or load the model with dtype=torch.float16.",
    ("hiyouga/LlamaFactory#7522", "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp"),
    ("310p",),
    _BAD_PARAMETER,
)
FLOAT8_CAST = Rule(
    "float8-cast",
    "The chip holds float8 bytes, but cannot convert them to or from another type.",
    "Convert on the host, before the tensor moves to the device.",
    ("Ascend/pytorch: torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp", "Ascend/pytorch#100"),
    A2_AND_A3,
    "561103",
)
COMPLEX_WITH_JIT = Rule(
    "complex-with-jit",
    "A complex tensor cannot be allocated while operators are compiled at run time, as they are by default on a 310P.",
    "Call `torch.npu.set_compile_mode(jit_compile=False)` first.",
    ("Ascend/pytorch: torch_npu/csrc/aten/common/TensorFactories.cpp",),
    code=_UNSUPPORTED,
)
RANK_ABOVE_EIGHT = Rule(
    "rank-above-eight",
    "A view may have any rank, but a copy or cast on the device takes at most 8 dimensions. `reshape` and `contiguous` "
    "copy a permuted view.",
    "Merge or drop dimensions first, or loop over the outermost one.",
    ("sgl-project/sglang#14159",),
    A2_AND_A3,
    _BAD_PARAMETER,
)
CHANNELS_LAST = Rule(
    "channels-last",
    "`to` and `contiguous` refuse the channels-last memory formats.",
    "Leave out `memory_format` on npu.",
    (
        "Ascend/pytorch: torch_npu/csrc/aten/common/ToKernelNpu.cpp",
        "Ascend/pytorch: torch_npu/csrc/aten/common/TensorProperties.cpp",
        "sgl-project/sglang#21633",
    ),
    code=_UNSUPPORTED,
)
OPERATOR_CHIP = Rule(
    "operator-chip",
    "Some operators exist only on the 950, and it has dropped some older ones.",
    "Choose the operator by `torch.npu.get_device_name()`. On the 950, use npu_fused_infer_attention_score or "
    "npu_fusion_attention.",
    (
        "Ascend/op-plugin: op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp",
        "Ascend/op-plugin: op_plugin/ops/opapi/ScaledMmKernelNpuOpApi.cpp",
        "Ascend/op-plugin: op_plugin/ops/opapi/DualLevelQuantMatmulKernelNpuOpApi.cpp",
    ),
)
CPU_FALLBACK = Rule(
    "cpu-fallback",
    "An operator with no npu kernel waits for the stream, copies its tensors to the host and runs there.",
    "Keep it out of hot loops and graph captures, or write it with other operators.",
    (
        "Ascend/pytorch: torch_npu/csrc/aten/VariableFallbackKernel.cpp",
        "Ascend/op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "Ascend/pytorch: test/npu/test_fault_mode.py",
    ),
    action=Action.WARN,
)

NZ_NARROW_MATMUL = Rule(
    "nz-narrow-matmul",
    "A matmul refuses a half-precision FRACTAL_NZ weight that has one row or one column.",
    "Leave that weight in the ND format.",
    ("vllm-project/vllm-ascend#10014", "vllm-project/vllm-ascend#10287", "vllm-project/vllm-ascend#16292"),
    A2_AND_A3,
    "EZ1001",
)
NZ_UNALIGNED_GROUPS = Rule(
    "nz-unaligned-groups",
    "npu_grouped_matmul fails on half-precision FRACTAL_NZ weights unless K and N are multiples of 16.",
    "Leave those weights in the ND format, or pad them.",
    ("sgl-project/sglang#21209",),
    A2_AND_A3,
)
PRIVATE_FORMAT_COPY = Rule(
    "private-format-copy",
    "A copy that involves a private format may only go to the host.",
    "Copy in the ND format, and call npu_format_cast afterwards.",
    ("Ascend/pytorch: torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp",),
    ("950",),
    _UNSUPPORTED,
)

FUSED_ARGUMENT = Rule(
    "fused-argument",
    "Each `npu_*` operator limits the types, shapes and values of its arguments. Most of these limits are the "
    "documented ones.",
    "Give the argument the type or shape that the message names. An attention mask is not broadcast: `expand` it.",
    (
        "Ascend/op-plugin: docs/zh/custom_APIs/torch_npu",
        "huggingface/diffusers#13490",
        "vllm-project/vllm-ascend#12907",
    ),
)
FUSED_SIZE = Rule(
    "fused-size",
    "Some `npu_*` operators are documented for certain sizes alone, such as heads of 64 or 128.",
    "Use a size that the message allows, or torch's own operators.",
    (
        "Ascend/op-plugin: docs/zh/custom_APIs/torch_npu",
        "vllm-project/vllm-ascend#9632",
        "vllm-project/vllm-ascend#7729",
    ),
    chips=A2_AND_A3,
)
FUSED_ON_CPU = Rule(
    "fused-on-cpu",
    "The `npu_*` operators have no CPU kernel.",
    "Move the tensor to npu, or use torch's own operator for CPU tensors.",
    ("Ascend/pytorch: test/npu/test_fault_mode.py", "vllm-project/vllm-omni#4992"),
)
MASK_MISSING = Rule(
    "mask-missing",
    "Without `atten_mask`, npu_fusion_attention ignores `sparse_mode`, `pre_tockens` and `next_tockens`, and silently "
    "attends to every key.",
    "Pass the mask. For sparse_mode 2 to 4 that is `torch.ones(2048, 2048, dtype=torch.bool).triu(1)`.",
    ("Ascend/op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention.md",),
    action=Action.WARN,
)
PAGED_MASK = Rule(
    "paged-mask",
    "When one token is decoded from a paged cache, a mask of shape [1, 1, 1, S] was silently ignored past key 512. "
    "There is one report, on torch_npu 2.10.",
    "Limit the keys with the KV lengths, or pass a `pse_shift` of shape [1, N, 1, S].",
    ("vllm-project/vllm-ascend#15503",),
    A2_AND_A3,
    action=Action.WARN,
)

CAPTURE_HOST_WAIT = Rule(
    "capture-host-wait",
    "The host cannot wait for a stream that is being captured. `.item()`, `nonzero`, `synchronize`, a CPU fallback and "
    "any blocking copy all wait.",
    "Keep the value on the device, or move the call out of the capture.",
    ("vllm-project/vllm-ascend#16736", "vllm-project/vllm-ascend#10309", "vllm-project/vllm-ascend#11696"),
    code="107027, or 107030 for a copy",
)
CAPTURE_UNJOINED = Rule(
    "capture-unjoined",
    "A capture fails at its end unless its stream has waited for every stream that branched off it.",
    "Call `torch.npu.current_stream().wait_stream(side)` before the capture ends.",
    ("vllm-project/vllm-ascend#13792", "vllm-project/vllm-ascend#15415"),
    code="107025",
)
CAPTURE_REPLAY = Rule(
    "capture-replay",
    "A graph cannot be replayed while another is being captured.",
    "Call the function that the inner graph captured when `torch.npu.is_current_stream_capturing()`.",
    ("vllm-project/vllm-omni#4519", "vllm-project/vllm-omni#6639"),
    code="ERR00007",
)
CAPTURE_ACLOP = Rule(
    "capture-aclop",
    "Operators on the older aclop path cannot be captured. Run-time compilation and private formats lead to it.",
    "Set `torch.npu.config.allow_internal_format = False` and `torch.npu.set_compile_mode(jit_compile=False)`, and "
    "convert formats before the capture.",
    ("vllm-project/vllm-ascend#3960", "vllm-project/vllm-ascend#15415"),
    code="ERR00007",
)
CAPTURE_FREED = Rule(
    "capture-freed",
    "A graph holds addresses, not tensors. After a captured tensor is freed, a replay reads or overwrites whatever "
    "took its place.",
    "Keep the tensor for as long as the graph, and give it new values with `copy_`.",
    ("vllm-project/vllm-ascend#13902", "vllm-project/vllm-ascend#16794"),
    code="507011, or none",
)

STREAM_RACE = Rule(
    "stream-race",
    "Streams run in any order. Two that use the same memory, one of them to write, give wrong values now and then.",
    "Make the later stream wait first: `later.wait_stream(earlier)`, or wait for an event.",
    ("Ascend/pytorch: test/npu/test_sanitizer_record_stream.py",),
)
MISSING_RECORD_STREAM = Rule(
    "missing-record-stream",
    "Freed memory goes straight back to the stream that allocated it, even while another stream still uses it.",
    "Call `tensor.record_stream(stream)` with the stream that used it, or wait for that stream before allocating.",
    ("vllm-project/vllm-ascend#13398", "Ascend/pytorch: torch_npu/npu/_stream_check.py"),
)
PENDING_COPY_READ = Rule(
    "pending-copy-read",
    "A non_blocking copy to the host returns before its target is filled.",
    "Call `torch.npu.current_stream().synchronize()` before using the tensor, or leave out non_blocking.",
    ("vllm-project/vllm-ascend#3372", "Ascend/pytorch: torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp"),
)
PENDING_COPY_WRITE = Rule(
    "pending-copy-write",
    "A non_blocking copy from pinned memory returns before its source is read.",
    "Wait for an event recorded after the copy before reusing the buffer, or copy from a fresh one.",
    ("vllm-project/vllm-ascend#12071", "vllm-project/vllm-ascend#16428"),
)

_PROCESS_GROUP = "Ascend/pytorch: torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"
HCCL_DTYPE = Rule(
    "hccl-dtype",
    "HCCL reduces int8, int16, int32, int64, float16, bfloat16 and float32, and on the 950 also uint64 and float64. "
    "`all_reduce` and `reduce` take bool and uint8 too, but `reduce_scatter` does not.",
    "Reduce in float32 or int32, or reduce a CPU tensor over a gloo group.",
    (_PROCESS_GROUP,),
    code="ERR02007",
)
HCCL_OPERATION = Rule(
    "hccl-operation",
    "HCCL has no bitwise reductions, and cannot receive from an unnamed rank.",
    "Use MIN or MAX on bool flags, and give `recv` its `src`.",
    (_PROCESS_GROUP,),
    code="ERR02007",
)
HCCL_UNWAITED = Rule(
    "hccl-unwaited",
    "A collective runs on its group's own stream. Until `wait()`, its results are not there, and its inputs not read.",
    "Call `wait()` on what the call returned, on the stream that uses the tensor next, or leave out async_op.",
    (_PROCESS_GROUP,),
)
HCCL_LAYOUT = Rule(
    "hccl-layout",
    "A collective takes contiguous tensors. One in a private format must begin at the start of its storage.",
    "Pass `tensor.contiguous()`, and copy the result back.",
    (_PROCESS_GROUP,),
    code="ERR02002, or ERR02007 for a private format",
)
