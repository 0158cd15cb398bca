"""Each rule has a program that breaks it and a near miss that it lets through. Most come from a public report."""

import contextlib
import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu

import foothill
from foothill.card import chips, faults, page, rules, tables
from foothill.device import options

NZ = 29
PROGRAMS = []


def program(rule, report=None, chip="a2"):
    """The function takes `bad`. With False it does what the fix says, or comes as close as is allowed."""

    def register(function):
        PROGRAMS.append(pytest.param(function, rule, report, chip, id=function.__name__))
        return function

    return register


def npu(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).add(1).to(dtype).to("npu")


def capture(body):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = body()
    return graph, result


@pytest.fixture(autouse=True)
def default_options(monkeypatch):
    monkeypatch.setattr(options, "_values", {})


@program("double-cast", "safetensors/safetensors#661")
def cast_to_double(bad):
    x = npu(3)
    got = x.double() if bad else x.cpu().double().to("npu")
    assert got.dtype == (torch.float32 if bad else torch.float64)


@program("operator-dtype", "huggingface/diffusers#10820")
def rotary_table_with_gradient(bad):
    angles = npu(4, 8, dtype=torch.float64).requires_grad_()
    (angles if bad else angles.float()).cos().repeat_interleave(2, dim=1)


@program("operator-dtype", "sgl-project/sglang#29011")
def scheduler_step_in_float64(bad):
    step = npu(2, dtype=torch.float64)
    torch.expm1(step) if bad else torch.exp(step) - 1


@program("operator-dtype", "vllm-project/vllm-omni#6571")
def gather_of_complex_phases(bad):
    phases, index = npu(6, 4, dtype=torch.complex128), torch.zeros(2, 4, dtype=torch.int64, device="npu")
    torch.gather(phases if bad else phases.real, 0, index)


@program("operator-dtype", "flagos-ai/FlagGems#3267")
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def random_complex_halves(bad):
    torch.randn(4, dtype=torch.complex32 if bad else torch.float16, device="npu")


@program("operator-dtype", "Ascend/pytorch#158")
def random_unsigned_pointers(bad):
    torch.randint(0, 100, (1,), dtype=torch.uint64 if bad else torch.int64, device="npu")


@program("operator-dtype", "flagos-ai/Torch-FL#135")
def linear_layer_in_float64(bad):
    x = npu(2, 3, 4, dtype=torch.float64)
    F.linear(x, x[0]) if bad else (x[:, :, None] * x[0]).sum(-1)


@program("operator-dtype")
def sort_in_float64(bad):
    x = npu(5, dtype=torch.float64)
    x.sort() if bad else x.argsort()  # torch builds argsort from sort, and the card does not


@program("doubtful-dtype")
def tanh_in_float64(bad):
    (torch.tanh if bad else torch.sin)(npu(3, dtype=torch.float64))


@program("no-bfloat16", "hiyouga/LlamaFactory#7522", chip="310p")
def arithmetic_in_bfloat16(bad):
    x = npu(2, 4, dtype=torch.bfloat16)
    x + x if bad else (x.t().clone(), x.to("cpu", torch.float16), torch.empty_like(x), str(x))


@program("float8-cast", "Ascend/pytorch#100")
def widening_a_float8_checkpoint(bad):
    weight = npu(4, dtype=torch.float8_e4m3fn)
    weight.to(torch.float16) if bad else weight.clone().to("cpu", torch.float16)


@program("complex-with-jit", chip="310p")
def complex_table(bad):
    if not bad:
        torch.npu.set_compile_mode(jit_compile=False)
    npu(3, dtype=torch.complex64)


@program("rank-above-eight", "sgl-project/sglang#14159")
def cast_of_nine_dimensions(bad):
    x = npu(*[2] * 9)
    x.half() if bad else (x.cpu(), x.contiguous(), x[0].half(), x[0].repeat_interleave(2, dim=0))


@program("channels-last", "sgl-project/sglang#21633")
def video_in_channels_last(bad):
    video = npu(1, 4, 2, 3, 3)
    video.contiguous(memory_format=torch.channels_last_3d if bad else torch.contiguous_format)


@program("channels-last")
def model_in_channels_last(bad):
    layer = torch.nn.Conv2d(4, 4, 3)
    if bad:
        layer.to("npu", memory_format=torch.channels_last)
    else:  # converted on the host, and sliced so that torch's group_norm asks for the format itself
        F.group_norm(layer.to(memory_format=torch.channels_last).to("npu").weight[:, :2], 2)


@program("operator-chip", chip="950")
def older_attention(bad):
    x = npu(1, 2, 16, 16, dtype=torch.float16)
    attend = torch_npu.npu_prompt_flash_attention if bad else torch_npu.npu_fused_infer_attention_score
    attend(x, x, x, num_heads=2, input_layout="BNSD")


@program("cpu-fallback")
def maximum_that_skips_nan(bad):
    (torch.fmax if bad else torch.maximum)(npu(3), npu(3))
    torch.inverse(torch.eye(2, device="npu"))  # the card has this, though not the operator that torch builds it from


@program("nz-narrow-matmul", "vllm-project/vllm-ascend#10014")
def gate_with_one_output(bad):
    weight = torch_npu.npu_format_cast(npu(1 if bad else 2, 32, dtype=torch.float16), NZ)
    F.linear(npu(4, 32, dtype=torch.float16), weight)


@program("nz-unaligned-groups", "sgl-project/sglang#21209")
def experts_of_an_odd_width(bad):
    weight = torch_npu.npu_format_cast(npu(2, 32, 24 if bad else 32, dtype=torch.float16), NZ)
    ends = torch.tensor([1, 4], device="npu")
    torch_npu.npu_grouped_matmul(
        [npu(4, 32, dtype=torch.float16)], [weight], group_list=ends, split_item=2, group_type=0
    )


@program("private-format-copy", chip="950")
def reloading_a_tiled_weight(bad):
    weight = torch_npu.npu_format_cast(npu(16, 16, dtype=torch.float16), NZ)
    weight.copy_(torch.ones(16, 16, dtype=torch.float16)) if bad else weight.cpu()


@program("fused-argument", "vllm-project/vllm-ascend#12907")
def quantised_matmul_with_a_half_scale(bad):
    x, scale = npu(16, 16, dtype=torch.int8), npu(16, dtype=torch.float16 if bad else torch.bfloat16)
    torch_npu.npu_quant_matmul(x, x, scale, output_dtype=torch.bfloat16)


@program("fused-size")
def rotating_heads_of_an_unusual_size(bad):
    torch_npu.npu_apply_rotary_pos_emb(*(npu(1, 1, 1, 80 if bad else 64) for _ in range(4)))


@program("fused-on-cpu", "vllm-project/vllm-omni#4992")
def fused_operator_on_the_host(bad):
    torch_npu.npu_swiglu(npu(2, 8).cpu() if bad else npu(2, 8))


@program("mask-missing")
def causal_attention_without_a_mask(bad):
    x = npu(1, 2, 16, 16, dtype=torch.float16)
    mask = None if bad else torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", atten_mask=mask, sparse_mode=2)


@program("paged-mask", "vllm-project/vllm-ascend#15503")
def masked_decoding_from_pages(bad):
    cache, table = npu(5, 128, 32, dtype=torch.float16), torch.arange(5, dtype=torch.int32, device="npu")[None]
    torch_npu.npu_fused_infer_attention_score(
        npu(1, 1, 32, dtype=torch.float16), cache, cache, num_heads=2, input_layout="BSH", block_table=table,
        block_size=128, actual_seq_lengths_kv=[513 if bad else 512],
        atten_mask=torch.zeros(1, 1, 1, 640, dtype=torch.bool, device="npu"),
    )  # fmt: skip


@program("capture-host-wait", "vllm-project/vllm-ascend#11696")
def upload_in_a_capture(bad):
    lengths = torch.tensor([3, 5]).pin_memory()
    capture(lambda: lengths.to("npu", non_blocking=not bad))


@program("capture-host-wait")
def fallback_in_a_capture(bad):
    x = npu(3)
    with foothill.ignore("cpu-fallback"):
        capture(lambda: x.hypot(x) if bad else (x * x + x * x).sqrt())


@program("capture-unjoined", "vllm-project/vllm-ascend#13792")
def branch_in_a_capture(bad):
    x, side = npu(3), torch.npu.Stream()

    def branch():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.add_(1)
        if not bad:
            torch.npu.current_stream().wait_stream(side)

    capture(branch)


@program("capture-replay", "vllm-project/vllm-omni#6639")
def graph_inside_a_graph(bad):
    x = npu(3)
    inner, _ = capture(lambda: x.add_(1))
    capture(inner.replay if bad else lambda: x.add_(1))


@program("capture-aclop", "vllm-project/vllm-ascend#15415")
def prefetch_into_a_tiled_buffer(bad):
    torch.npu.config.allow_internal_format = True
    buffer, stored = npu(16, 16, dtype=torch.float16), torch.ones(16, 16, dtype=torch.float16).pin_memory()
    buffer = torch_npu.npu_format_cast(buffer, NZ) if bad else buffer
    capture(lambda: buffer.copy_(stored, non_blocking=True))


@program("capture-freed", "vllm-project/vllm-ascend#13902")
def reloading_weights_under_a_graph(bad):
    layer, x = torch.nn.Linear(4, 4).to("npu").requires_grad_(False), npu(2, 4)
    graphs = [capture(lambda: layer(x))[0] for _ in range(2)]
    if bad:
        layer.weight.data = npu(4, 4)
    else:
        layer.weight.data.copy_(npu(4, 4))
    graphs[0].replay()


@program("capture-freed", "vllm-project/vllm-ascend#16794")
def dropping_a_graphs_output(bad):
    x = npu(3)
    outputs = [torch.empty_like(x)] if bad else []
    graph, _ = capture(lambda: (outputs or [torch.empty_like(x)])[0][1:].copy_(x[1:] * 2) is None)
    outputs.clear()  # what the capture itself allocated stays in the graph's pool
    graph.replay()


@program("stream-race")
def consumer_on_a_second_stream(bad):
    x, side = npu(3) * 2, torch.npu.Stream()
    if not bad:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x + 1


@program("missing-record-stream", "vllm-project/vllm-ascend#13398")
def sampling_noise_from_a_side_stream(bad):
    side, probabilities = torch.npu.Stream(), npu(2, 64)
    for _ in range(2):
        with torch.npu.stream(side):
            noise = torch.empty_like(probabilities).exponential_()
        torch.npu.current_stream().wait_stream(side)
        if not bad:
            noise.record_stream(torch.npu.current_stream())
        probabilities.div_(noise)
        del noise


@program("pending-copy-read", "vllm-project/vllm-ascend#3372")
def split_sizes_through_numpy(bad):
    sizes = torch.arange(3, device="npu").to("cpu", non_blocking=True).numpy()
    if not bad:
        torch.npu.synchronize()
    assert sizes.sum() == 3


@program("pending-copy-write", "vllm-project/vllm-ascend#12071")
def reusing_a_staging_buffer(bad):
    staging, on_device = torch.zeros(4).pin_memory(), npu(4)
    for step in range(2):
        staging[:2] = step
        on_device.copy_(staging if bad else staging.clone().pin_memory(), non_blocking=True)


@program("pending-copy-write", "vllm-project/vllm-ascend#16428")
def reusing_a_staging_buffer_through_numpy(bad):
    staging, on_device, copied = torch.zeros(4).pin_memory(), npu(4), torch.npu.Event()
    array = staging.numpy()
    for step in range(2):
        if not bad:
            copied.synchronize()
        array[:] = step
        on_device.copy_(staging, non_blocking=True)
        copied.record()


@contextlib.contextmanager
def group_of_one():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@program("hccl-dtype")
def summing_a_metric_in_float64(bad):
    with group_of_one():
        (dist.all_reduce if bad else functools.partial(dist.broadcast, src=0))(npu(2, dtype=torch.float64))


@program("hccl-dtype")
def scattering_a_sum_of_bytes(bad):
    x = npu(2, dtype=torch.uint8)
    with group_of_one():
        dist.reduce_scatter(x.clone(), [x]) if bad else dist.all_reduce(x)


@program("hccl-operation")
def joining_flags_bitwise(bad):
    with group_of_one():
        dist.all_reduce(npu(2, dtype=torch.int32), dist.ReduceOp.BOR if bad else dist.ReduceOp.MAX)


@program("hccl-layout")
def reducing_a_column(bad):
    with group_of_one():
        dist.all_reduce(npu(3, 3)[:, 1] if bad else npu(3, 3)[1])


@program("hccl-unwaited")
def reading_a_sum_before_its_wait(bad):
    x, y = npu(2), npu(2)
    with group_of_one():
        work = dist.all_reduce(x, async_op=True)
        (x if bad else y).sum()
        work.wait()
        x.sum()


@program("hccl-unwaited")
def reusing_the_input_of_a_gather(bad):
    x = npu(2)
    with group_of_one():
        work = dist.all_gather([npu(2)], x, async_op=True)
        x.zero_() if bad else x.sum()
        work.wait()


@program("hccl-unwaited")
def waiting_only_for_a_later_call(bad):
    x = npu(2)
    with group_of_one():
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(npu(2), group=dist.new_group() if bad else None)
        x.sum()


each_program = pytest.mark.parametrize(("run", "rule", "report", "chip"), PROGRAMS)


@each_program
def test_the_fault_is_caught_on_its_line(run, rule, report, chip, breaks):
    with chips.use(chip), breaks(rule) as caught:
        run(bad=True)
    assert f"{__file__}:" in caught.fault.line
    cited = {*rules.named(rule).evidence, *(source for lack in tables.LACKS for source in lack.evidence)}
    assert report is None or report in cited


@each_program
def test_the_near_miss_passes(run, rule, report, chip):
    with chips.use(chip):
        run(bad=False)
        torch.npu.synchronize()
    assert not faults.journal


@each_program
def test_a_rule_can_be_switched_off_for_a_block_only(run, rule, report, chip, breaks):
    with chips.use(chip):
        with foothill.ignore(rule):
            if rule == "double-cast":
                assert npu(3).double().dtype == torch.float64
            else:
                run(bad=True)
            torch.npu.synchronize()
        assert not faults.journal
        with breaks(rule):
            run(bad=True)


def test_every_rule_has_a_program_and_evidence():
    assert {case.values[1] for case in PROGRAMS} == set(rules.RULES)
    assert all(rule.evidence and set(rule.chips) <= set(chips.CHIPS) for rule in rules.RULES.values())


def test_the_tables_name_real_operators():
    lacking = [name for lack in tables.LACKS for name in lack.operators.split()]
    removed = {"cholesky"} if torch.__version__ >= "2.14" else set()
    for name in {*lacking, *tables.DOUBTFUL_IN_FLOAT64, *tables.CPU_FALLBACKS} - removed:
        packet = name.partition(".")[0]
        assert hasattr(torch.ops.aten, packet) or hasattr(torch.ops.aten, packet + "_"), name


def test_a_rule_holds_only_on_its_chips():
    x = npu(4, dtype=torch.float8_e4m3fn)
    with chips.use("950"):
        assert torch.equal(x.float().cpu(), x.cpu().float())


def test_a_message_has_the_rule_chip_line_code_and_fix(breaks, here):
    x = npu(*[2] * 9)
    with breaks("rank-above-eight") as caught:
        line = here(); x.clone()  # noqa: E702 # fmt: skip
    for part in ("has 9", "Ascend910B1", line, "EZ1001", rules.RANK_ABOVE_EIGHT.fix, "FOOTHILL_IGNORE=rank-above"):
        assert part in str(caught.value)


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match="no card rule named 'rank'.*rank-above-eight"), foothill.ignore("rank"):
        pass


def test_keeping_going_finds_the_same_fault_on_each_line_and_computes_values(keep_going):
    x = npu(2, 2, dtype=torch.float64)
    with keep_going() as found:
        first = x @ x
        for _ in range(3):
            second = x @ x
    assert [(fault.rule.name, fault.count) for fault in found] == [("operator-dtype", 1), ("operator-dtype", 3)]
    torch.testing.assert_close([first.cpu(), second.cpu()], [x.cpu() @ x.cpu()] * 2)


def test_keeping_going_gives_a_capture_real_values_to_read(keep_going):
    x = torch.tensor([1.0, 2.0, 4.0], device="npu")
    with keep_going() as found:
        graph, got = capture(lambda: x / (x + 1).max().item() * (x * 2).min().item())
    graph.replay()
    assert [fault.rule.name for fault in found] == ["capture-host-wait"]
    torch.testing.assert_close(got.cpu(), x.cpu() / 5 * 2)


def test_arguments_with_no_meaning_are_refused_even_with_the_rule_off():
    with foothill.ignore("fused-argument"), pytest.raises(faults.CardError, match="npu_rms_norm: gamma"):
        torch_npu.npu_rms_norm(npu(2, 8), npu(5))


def test_the_page_of_rules_is_current():
    assert (Path(__file__).parents[2] / "docs/rules.md").read_text() == page.text(), "run `make docs`"
