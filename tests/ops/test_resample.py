import random

import ops_multimodal_fusion  # noqa: F401
import pytest
import torch
import torch.nn.functional as F

MODES = [("nearest", 1), ("nearest", 2), ("nearest", 3), ("nearest-exact", 2)]
MODES += [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
upsample_linear1d = torch.ops.ops_multimodal_fusion.upsample_linear1d


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_interpolate_matches_the_cpu(mode, rank, kernels_run):
    rng = random.Random(f"{mode}{rank}")
    for _ in range(6):
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        x = torch.randn(2, rng.choice([3, 20]), *(rng.choice([2, 7, 33]) for _ in range(rank))).to(dtype)
        if rank > 1 and rng.random() < 0.3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        options = rng.choice([{"size": [rng.choice([1, 9, 66]) for _ in range(rank)]}, {"scale_factor": 1.7}])
        if not mode.startswith("nearest"):
            options["align_corners"] = rng.random() < 0.5
        got = F.interpolate(x.npu(), mode=mode, **options).cpu()
        want = F.interpolate(x.float() if mode.startswith("nearest") else x.double(), mode=mode, **options)
        torch.testing.assert_close(got, want.to(dtype), atol=3e-5, rtol=torch.finfo(dtype).eps)
        assert got.is_contiguous() == want.is_contiguous()
    assert "resample_tiles" in kernels_run


@pytest.mark.parametrize(("size", "align", "scale"), [(50, False, None), (9, True, None), (39, False, 1.7)])
def test_upsample_linear1d_and_its_gradient_match_float64(size, align, scale, kernels_run):
    x = torch.randn(2, 3, 23, dtype=torch.float64, requires_grad=True)
    want = F.interpolate(x, None if scale else size, scale, "linear", align)
    upstream = torch.randn_like(want)
    want.backward(upstream)
    ours = x.detach().float().npu().requires_grad_()
    got = upsample_linear1d(ours, size, align, scale)
    got.backward(upstream.float().npu())
    torch.testing.assert_close(got.cpu(), want.float())
    torch.testing.assert_close(ours.grad.cpu(), x.grad.float())
    assert "resample_tiles" in kernels_run


def test_upsample_linear1d_has_a_fake_kernel():
    checks = ("test_schema", "test_faketensor")  # torch's autograd check knows only its own devices
    torch.library.opcheck(upsample_linear1d.default, (torch.randn(2, 3, 5, device="npu"), 8), test_utils=checks)


@pytest.mark.parametrize(
    ("shape", "dtype", "args", "named"),
    [
        ((2, 3), torch.float32, (6,), "input"),
        ((1, 0, 3), torch.float32, (6,), "input"),
        ((1, 1, 3), torch.int32, (6,), "input"),
        ((1, 1, 3), torch.float32, (0,), "output_size"),
        ((1, 1, 4), torch.float32, (7, False, 1.7), "output_size"),
        ((1, 1, 3), torch.float32, (6, False, float("nan")), "scale"),
    ],
)
def test_upsample_linear1d_names_the_bad_argument(shape, dtype, args, named):
    with pytest.raises(RuntimeError, match=f"upsample_linear1d: {named} must"):
        upsample_linear1d(torch.zeros(shape, dtype=dtype, device="npu"), *args)
