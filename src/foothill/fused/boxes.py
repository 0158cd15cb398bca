"""Box regression for object detection: the overlaps that serve as losses, and the coding of boxes against anchors."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, check_choice, check_tensor, require, unbuilt
from foothill.fused.define import fused_op

_TINY = 1e-9  # keeps an empty box from dividing by zero


class _Boxes(NamedTuple):
    """Corners, each as [2, n] for x and y."""

    low: Tensor
    high: Tensor

    @property
    def size(self) -> Tensor:
        return self.high - self.low

    @property
    def area(self) -> Tensor:
        return self.size[0] * self.size[1]


class _Pairs(NamedTuple):
    first: _Boxes
    second: _Boxes
    hull: _Boxes
    union: Tensor
    iou: Tensor

    def distance_iou(self) -> Tensor:
        apart = (self.second.low + self.second.high - self.first.low - self.first.high) / 2
        return self.iou - apart.square().sum(0) / (self.hull.size.square().sum(0) + _TINY)


def _pairs(boxes: Tensor, gtboxes: Tensor, is_centred: bool, mode: int) -> _Pairs:
    check_tensor("self", boxes, FLOATS, shape=[4, None])
    check_tensor("gtboxes", gtboxes, FLOATS, shape=boxes.shape)
    check_choice("mode", mode, (0, 1))

    def corners(x: Tensor) -> _Boxes:
        front, back = x[:2].float(), x[2:].float()
        return _Boxes(front - back / 2, front + back / 2) if is_centred else _Boxes(front, back)

    first, second = corners(boxes), corners(gtboxes)
    shared = (first.high.minimum(second.high) - first.low.maximum(second.low)).clamp(min=0)
    overlap = shared[0] * shared[1]
    union = first.area + second.area - overlap + _TINY
    hull = _Boxes(first.low.minimum(second.low), first.high.maximum(second.high))
    return _Pairs(first, second, hull, union, overlap / union)


@fused_op(differentiable=True)
def npu_giou(self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = False, mode: int = 0) -> Tensor:
    """The generalised IoU of each pair of [4, n] boxes, as [n, 1]. With `trans` a box is its centre and size."""
    pairs = _pairs(self, gtboxes, trans, mode)
    unbuilt(is_cross=is_cross, mode=mode)
    hull = pairs.hull.area + _TINY
    return (pairs.iou - (hull - pairs.union) / hull)[:, None].to(self.dtype)


@fused_op(differentiable=True)
def npu_diou(self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = False, mode: int = 0) -> Tensor:
    """The distance IoU of each pair, as [1, n]."""
    pairs = _pairs(self, gtboxes, trans, mode)
    unbuilt(is_cross=is_cross, mode=mode)
    return pairs.distance_iou()[None].to(self.dtype)


# atan_sub_flag only has the card keep a value for its gradient.
@fused_op(differentiable=True)
def npu_ciou(
    self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = True, mode: int = 0,
    atan_sub_flag: bool = False,
) -> Tensor:  # fmt: skip
    """The complete IoU of each pair, as [1, n]. The weight of the aspect term has no gradient."""
    pairs = _pairs(self, gtboxes, trans, mode)
    unbuilt(is_cross=is_cross, mode=mode)
    first, second = (torch.atan(boxes.size[0] / (boxes.size[1] + _TINY)) for boxes in (pairs.first, pairs.second))
    aspect = (2 / math.pi * (second - first)).square()
    weight = (aspect / (1 - pairs.iou + aspect + _TINY)).detach()
    return (pairs.distance_iou() - weight * aspect)[None].to(self.dtype)


def _centre_and_size(name: str, boxes: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    """Of [n, 4] boxes whose corners are their first and last pixels."""
    check_tensor(name, boxes, FLOATS, shape=[count, 4])
    low, high = boxes.float().chunk(2, 1)
    return (low + high) / 2, high - low + 1


@fused_op()
def npu_bounding_box_encode(
    anchor_box: Tensor, ground_truth_box: Tensor, means0: float, means1: float, means2: float, means3: float,
    stds0: float, stds1: float, stds2: float, stds3: float,
) -> Tensor:  # fmt: skip
    """Each box's shift and log scale from its anchor, standardised."""
    origin, unit = _centre_and_size("anchor_box", anchor_box, None)
    centre, size = _centre_and_size("ground_truth_box", ground_truth_box, anchor_box.shape[0])
    deltas = torch.cat([(centre - origin) / unit, (size / unit).log()], 1)
    means, stds = deltas.new_tensor([[means0, means1, means2, means3], [stds0, stds1, stds2, stds3]])
    return ((deltas - means) / stds).to(anchor_box.dtype)


@fused_op()
def npu_bounding_box_decode(
    rois: Tensor, deltas: Tensor, means0: float, means1: float, means2: float, means3: float, stds0: float,
    stds1: float, stds2: float, stds3: float, max_shape: list[int], wh_ratio_clip: float,
) -> Tensor:  # fmt: skip
    """The inverse of `npu_bounding_box_encode`, kept inside an image whose height and width are `max_shape`."""
    origin, unit = _centre_and_size("rois", rois, None)
    check_tensor("deltas", deltas, FLOATS, shape=rois.shape)
    require(len(max_shape) == 2, f"max_shape must be a height and a width, but is {max_shape}")
    require(wh_ratio_clip > 0, f"wh_ratio_clip must be positive, but is {wh_ratio_clip}")
    means, stds = unit.new_tensor([[means0, means1, means2, means3], [stds0, stds1, stds2, stds3]])
    shift, log_scale = (deltas.float() * stds + means).chunk(2, 1)
    most = abs(math.log(wh_ratio_clip))
    centre, reach = origin + unit * shift, (unit * log_scale.clamp(-most, most).exp() - 1) / 2
    last = unit.new_tensor(max_shape[::-1] * 2) - 1
    return torch.cat([centre - reach, centre + reach], 1).clamp(min=0).minimum(last).to(rois.dtype)
