"""Chooses the order in which a stored node's axes lie in memory."""

from foothill.graph.nest import Nest
from foothill.graph.nodes import Need, Node, Strided
from foothill.graph.strides import Ints, channels_last, dense, footprint, order_of, reordered, same, try_translate


def restrided(tensor: Strided, strides: Ints) -> tuple[Ints, int] | None:
    """The view's strides and offset if its node had `strides`, unless it would then need more axes."""
    node = tensor.node
    if same(node.shape, node.strides, strides):
        return tensor.strides, tensor.offset
    if tensor.dtype != node.dtype or not tensor.numel:
        return None
    found = try_translate(tensor.shape, tensor.strides, tensor.offset, node.shape, node.strides, strides)
    if found is None:
        return None
    # Axes of size 1 get the strides of a dense tensor, by which torch recognises a layout.
    if tensor.ndim == 4 and same(tensor.shape, found[0], channels_last(tensor.shape)):
        return channels_last(tensor.shape), found[1]
    return tuple(step or (1 if size == 1 else 0) for size, step in zip(tensor.shape, found[0], strict=True)), found[1]


def choose(node: Node, natural: Ints) -> Ints:
    """What the calls that read the node want, or else the `natural` strides, which cost its producer least."""
    if node.has_fixed_layout or any(need is Need.EAGER for _, need in node.needs):
        return node.strides
    wanted = [
        _as_ordered(tensor, channels_last(tensor.shape)) for tensor, need in node.needs if need is Need.CHANNELS_LAST
    ]
    strides = wanted[0] if wanted else natural
    for tensor, need in node.needs:
        found = restrided(tensor, strides)
        if found is None or (need is Need.ANY and not wanted and not _suits(tensor, found[0])):
            return node.strides
    return strides


def _suits(tensor: Strided, strides: Ints) -> bool:
    """Matmul and attention want dense rows, and pooling wants dense rows or channels."""
    return (
        tensor.shape[-1:] == (1,)
        or strides[-1:] == (1,)
        or (tensor.ndim == 4 and strides == channels_last(tensor.shape))
    )


def _as_ordered(tensor: Strided, wanted: Ints) -> Ints:
    """Strides for the node under which the view's axes lie in the order of `wanted`."""
    node = tensor.node

    def rank(axis: int) -> tuple[int, int]:
        step = node.strides[axis]
        spans = zip(tensor.shape, tensor.strides, wanted, strict=True)
        return -next((key for size, stride, key in spans if stride <= step < stride * size), node.numel), -step

    return dense(node.shape, sorted(range(len(node.shape)), key=rank))


def following(node: Node, nest: Nest) -> Ints:
    """The strides under which the nest's store goes through memory as its largest load does."""
    load = nest.largest_load()
    if load is None or footprint(nest.sizes, load.strides) * 16 < nest.inner_size(0):
        return node.strides
    steps = [0] * len(node.shape)
    for axis, (size, stride) in enumerate(zip(node.shape, node.strides, strict=True)):
        inside = zip(nest.store.strides, load.strides, strict=True)
        steps[axis] = min((abs(read) for write, read in inside if read and stride <= write < stride * size), default=0)
    return dense(node.shape, reordered(order_of(node.strides), steps))
