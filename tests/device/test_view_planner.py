"""Each copy of a view emits the events that name it, and gives the CPU's values."""

import pytest
import torch
import torch_npu

SHAPE = (8, 32, 16, 20)
D, H = "contiguous_d_", "contiguous_h_"


def events_of(function):
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        result = function()
    return result, [event.name for event in profile.function_events if not event.name.startswith("aten::")]


def card_events(names):
    return [name for name in names if name.startswith(("contiguous_", "d2d", "Identity"))]


@pytest.mark.parametrize(
    "code, view, expected",
    [
        (0, lambda x: x[1:3].flatten(), [D + "Reshape"]),
        (0, lambda x: x[:, 3:9, 1:], [D + "Slice"]),
        (0, lambda x: x[:, 1:20:3], [D + "StridedSlice"]),
        (0, lambda x: x[:, :, 4], [D + "StridedSlice"]),
        (0, lambda x: x.permute(0, 2, 3, 1), [D + "Transpose"]),
        (0, lambda x: x.expand(2, *SHAPE), [D + "BroadcastTo"]),
        (0, lambda x: x[..., ::3], [D + "AsStrided"]),
        (0, lambda x: x.flatten(2)[:, 2:9], [H + "combined", H + "match", D + "Slice"]),
        (0, lambda x: x[:, 2:9].transpose(0, 3), [H + "combined", D + "Slice", D + "Transpose"]),
        (29, lambda x: x.flatten(0, 1)[:7], [D + "Reshape"]),
        (29, lambda x: x[:, :, 1:, 3:19], [D + "Slice"]),
        (3, lambda x: x[1:, 5:30], [D + "Slice"]),
        (3, lambda x: x.flatten(0, 1), ["Identity", "d2dCopyAsync"]),
        (4, lambda x: x.transpose(1, 3), ["Identity", D + "Transpose"]),
    ],
)
def test_clone(code, view, expected, monkeypatch):
    monkeypatch.setenv("COMBINED_ENABLE", "1")
    x = torch.randn(SHAPE)
    source = view(torch_npu.npu_format_cast(x.npu(), code))
    result, names = events_of(lambda: source.clone(memory_format=torch.contiguous_format))
    assert card_events(names) == expected
    assert torch.equal(result.cpu(), view(x))
    if expected != [D + "Reshape"]:
        assert any("copy_tiles" in name for name in names)
    if code and len(expected) == 1:
        assert torch_npu.get_npu_format(result) == code


def test_combined_views_need_their_switch(monkeypatch):
    monkeypatch.delenv("COMBINED_ENABLE", raising=False)
    view = torch.randn(5, 6, 7, 8, device="npu").flatten(2)[:, 1:4]
    assert card_events(events_of(view.contiguous)[1]) == [D + "AsStrided"]


def test_copy_names_its_target():
    x, y = torch.randn(2, 16, 32, device="npu"), torch.randn(2, 16, 32, device="npu")
    assert card_events(events_of(lambda: x[:, ::2].copy_(y[:, :8]))[1]) == [D + "ViewCopy"]
    assert card_events(events_of(lambda: x[1].copy_(y[0]))[1]) == ["d2dCopyAsync"]
    x, y = (torch_npu.npu_format_cast(tensor, 29) for tensor in (x, y))
    assert card_events(events_of(lambda: x.copy_(y))[1]) == ["d2dCopyAsync with format"]
    assert torch.equal(x, y)


def test_an_operator_repoints_a_plain_part_and_converts_a_tiled_one():
    x = torch.randn(4, 16, device="npu")
    assert card_events(events_of(lambda: x[1] + 1)[1]) == [H + "memRepoint"]
    assert card_events(events_of(lambda: x + 1)[1]) == []
    tiled = torch_npu.npu_format_cast(x, 29)
    assert card_events(events_of(lambda: tiled + 1)[1]) == ["Identity"]
    assert card_events(events_of(lambda: tiled + 1)[1]) == []  # kept until the next write


def test_large_copies_keep_torch_errors_and_overlap_rules():
    x = torch.randn(128, 128, device="npu")
    with pytest.raises(RuntimeError, match="more than one element"):
        x[:1].expand(128, 128).copy_(x.t().clone())
    with pytest.raises(RuntimeError, match="some elements"):
        x.copy_(x.t())
    with pytest.raises(RuntimeError, match="must match"):
        x.copy_(torch.ones(127, 128, device="npu").t())
    expected = x.cpu()[:, 64:].clone()
    assert torch.equal(x[:, :64].copy_(x[:, 64:]).cpu(), expected)
