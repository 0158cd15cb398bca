"""Random lines of torch."""

import math

import torch

from foothill.runtime.tape import may_overlap
from fuzz.writer import SIZES, Writer

MOST_PRODUCTS = 4_000_000  # in one line; torch's own float16 kernels are slow


class TorchWriter(Writer):
    WEIGHTS = {
        **{"view": 5, "arithmetic": 4, "extreme": 2, "discrete": 3, "reduction": 2, "search": 1, "move": 3, "write": 3},
        **{"product": 3, "convolution": 4, "pooling": 2, "resampling": 2, "attention": 2},
        **{"smooth": 2, "singular": 0.7, "moment": 1.5, "norm": 2, "far_from_one": 0.3},
    }
    ROUNDING = frozenset({"attention", "smooth", "singular", "moment", "norm", "far_from_one"})
    SHARP = frozenset({"discrete", "search", "write", "singular", "far_from_one"})
    KINKED = frozenset({"extreme", "pooling"})

    def _part(self) -> str:
        start = self.rng.randrange(self.size // 2 + 1)
        stop, step = self.rng.choice(["", "", -1, self.rng.randint(start + 1, self.size + 1)]), self.pick(*"1123")
        return f"{self.x}[{':, ' * self.axis}{start}:{stop}:{step}]"

    def _axes(self) -> list[int]:
        return self.rng.sample(range(self.rank), self.rng.randint(min(self.rank, 1), self.rank))

    def _numbers(self, count: int, *options: int) -> list[int]:
        return self.rng.choices(options, k=count) if self.flag() else [self.rng.choice(options)] * count

    def view(self) -> str:
        x, axis, rng = self.x, self.axis, self.rng
        return self.pick(
            self._part(),
            self._part(),
            f"{x}.permute({rng.sample(range(self.rank), self.rank)})",
            f"{x}.transpose({axis}, {rng.choice([0, -1, -2])})",
            f"{x}.unflatten({axis}, ({self.divisor(self.size)}, -1))",
            f"{x}.flatten({rng.randint(0, axis)}, {axis})",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.select({axis}, {rng.randrange(max(self.size, 1))})",
            f"{x}.unsqueeze({axis})",
            f"{x}.expand(2, *{x}.shape)",
            f"{x}.chunk({rng.choice([2, 3])}, {axis})[{rng.choice([0, -1])}]",
            f"{x}.diagonal({rng.randint(-1, 1)})",
            f"{x}.unfold({axis}, {rng.choice([2, 3])}, {rng.choice([1, 2])})",
        )

    def arithmetic(self) -> str:
        x, y = self.x, self.y
        return self.pick(
            *(f"{x} {operator} {y}" for operator in "+-*"),
            f"{x} {self.pick(*'+-*')} {self.pick('2', '-1', '2.0', '0.5')}",
            lambda: f"{x} {self.pick(*'+*')} {self.fresh(*(self.rng.choice([1, size]) for size in self.shape))}",
            f"{x}.{self.pick('neg', 'square', 'clone', 'contiguous')}()",
            f"{x}.{self.pick('float', 'half', 'bfloat16')}()",
            f"torch.{self.pick('add', 'sub', 'rsub')}({x}, {y}, alpha=2)",
            self.pick(f"{x}.addcmul({y}, {y}, value=-1)", f"{x}.lerp({y}, {self.pick('0.25', '2.0')})", f"{x} ** 3"),
            f"{x} + torch.arange({x}.shape[-1], device={x}.device) % 3",
            f"{x} - torch.{self.pick('ones', 'zeros')}_like({y})",
        )

    def extreme(self) -> str:
        x, y = self.x, self.y
        return self.pick(
            f"{x}.{self.pick('abs', 'relu')}()",
            f"torch.{self.pick('maximum', 'minimum')}({x}, {y})",
            f"{x}.clamp({self.pick('-1, 2', 'max=1', f'min={y}')})",
            f"F.{self.pick('hardtanh', 'leaky_relu', 'hardswish', 'hardsigmoid')}({x})",
            f"{x}.{self.pick('amax', 'amin')}({self._axes()}, {self.flag()})",
        )

    def discrete(self) -> str:
        x, y = self.x, self.y
        return self.pick(
            f"{x} {self.pick('<', '<=', '==', '!=', '>')} {self.pick(y, y, '1', '0.5')}",
            f"{x} {self.pick(*'&|^')} {y}",
            f"{x}.{self.pick('sign', 'isnan', 'isinf', 'logical_not', 'bool', 'bitwise_not')}()",
            f"({x} / 2).{self.pick('floor', 'ceil', 'trunc', 'round')}()",
            f"torch.logical_{self.pick('and', 'or', 'xor')}({x}, {y})",
            f"torch.where({x} > 0, {y}, {self.pick(x, '3')})",
            f"{x}.masked_fill({y} < 1, {self.pick('1', '-inf')})",
            f"{x}.nan_to_num(1, 2, 3).{self.pick('int()', 'long()', 'short()', 'clamp(-9, 9).to(torch.int8)')}",
            f"{x} {self.pick('//', '%')} {self.pick('2', '3', '-2')}",
        )

    def reduction(self) -> str:
        return self.pick(*[f"{self.x}.sum({self._axes()}, {self.flag()})"] * 5, f"{self.x}.cumsum({self.axis})")

    def search(self) -> str:
        x, axis = self.x, self.axis
        return self.pick(
            f"{x}.{self.pick('any', 'all')}({self._axes()}, {self.flag()})",
            f"{x}.{self.pick('argmax', 'argmin')}({axis})",
            f"{x}.max({axis})[{self.pick('0', '1')}]",
            f"{x}.sign().prod({axis})",
            f"{x}.gather({axis}, ({self.y} > 0).long() % torch.atleast_1d({x}).shape[{axis}])",
        )

    def move(self) -> str:
        x, y, axis, rng = self.x, self.y, self.axis, self.rng
        padding = [rng.randint(-1, 3) for _ in range(rng.choice([2, 4]))]
        return self.pick(
            f"torch.cat([{x}, {y}, {self._part()}], {axis})",
            f"torch.cat([-{x}.chunk(2, {axis})[1], {x}.chunk(2, {axis})[0]], {axis})",
            f"torch.stack([{x}, {y}], {rng.choice([axis, -1])})",
            f"{x}.flip({self._axes()})",
            f"{x}.roll({rng.randint(-5, 5)}, {axis})",
            f"F.pad({x}, {padding}, value=1)",
            f"F.pad({x}, {list(map(abs, padding))}, '{self.pick('reflect', 'replicate', 'circular')}')",
            f"{x}.repeat({[rng.choice([1, 1, 2]) for _ in self.shape]})",
            f"{x}.repeat_interleave(2, {axis})",
            f"{x}.index_select({axis}, torch.arange(9, device={x}.device) * 7 % {x}.shape[{axis}])",
            f"{x}.{self.pick('tril', 'triu')}({rng.randint(-1, 1)})",
            f"{x}.select_scatter({y}.select({axis}, 0), {axis}, -1).contiguous()",
            self.pick(  # the reshape is for an empty tensor, whose shape torch's CPU kernel does not change
                f"F.pixel_shuffle({x}, 2).contiguous()",
                f"F.pixel_unshuffle({x}, 2).contiguous().reshape(*{x}.shape[:-3], 4 * {x}.shape[-3], "
                f"{x}.shape[-2] // 2, {x}.shape[-1] // 2)",
            ),
        )

    def write(self) -> str:
        # torch leaves a write to elements that overlap, or from a source that overlaps them, undefined.
        self.need(not may_overlap(self.shape, self.tensor.stride()))
        shares = self.values[self.y].untyped_storage() is self.tensor.untyped_storage()
        source = f"{self.y}.clone()" if shares else self.y
        call = self.pick(
            *("mul_(2)", "fill_(1)", "relu_()", "neg_()", "zero_()", "clamp_(0, 1)"),
            *(f"{method}({source})" for method in ("add_", "mul_", "copy_")),
            f"masked_fill_({self.y} > 0, 0)",
        )
        return f"{self.pick(self.x, self._part())}.{call}"

    def product(self) -> str:
        self.need(self.rank and (self.dtype.is_floating_point or self.dtype == torch.int8))
        x, (*outer, depth), width, fresh = self.x, self.shape, self.rng.choice(SIZES), self.fresh
        self.need(self.tensor.numel() * width <= MOST_PRODUCTS)
        if self.dtype == torch.int8:
            return f"torch._int_mm({x}, {fresh(depth, width, depth=depth)})"
        scales = f"beta={self.pick('1', '0', '2')}, alpha={self.pick('1', '-1', '2')}"
        added = "addmm" if self.rank == 2 else self.pick("baddbmm", "addbmm")
        return self.pick(
            *[lambda: f"F.linear({x}, {fresh(width, depth, depth=depth)}, {self.maybe_fresh(width)})"] * 2,
            lambda: f"{x} @ {fresh(*outer[:-1], depth, width, depth=depth)}",
            lambda: f"{fresh(width, depth, depth=depth)} @ {x}.mT",
            lambda: f"{x} @ {fresh(depth, depth=depth)}",
            lambda: f"torch.{added}({fresh(width)}, {x}, {fresh(*outer[:-1], depth, width, depth=depth)}, {scales})",
            f"{x} @ {self.y}.to({x}.dtype).mT",  # torch lets the types differ only if there is nothing to multiply
        )

    def convolution(self) -> str:
        self.need(3 <= self.rank <= 5 and self.dtype.is_floating_point and self.tensor.numel())
        rng, axes, channels = self.rng, self.rank - 2, self.shape[1]
        groups = rng.choice([1, 1, 1, channels, self.divisor(channels)])
        outputs = groups * rng.choice(SIZES if groups == 1 else [1, 1, 2, 3, 16])
        taps, strides = self._numbers(axes, 1, 2, 3, 3, 5), self._numbers(axes, 1, 1, 1, 2, 2, 3)
        padding, dilation = self._numbers(axes, 0, 1, 1, 2), self._numbers(axes, 1, 1, 1, 2)
        if rng.random() < 0.3:  # the usual kind, which may go through Winograd's transforms
            taps, strides, dilation = [3] * axes, [1] * axes, [1] * axes
        # oneDNN may crash where every window lies wholly in the padding.
        spans = zip(self.shape[2:], taps, padding, strides, strict=True)
        self.need(not any(size == count == 1 and border % stride for size, count, border, stride in spans))
        self.rounds = taps == [3, 3] and strides == dilation == [1, 1]
        depth = channels // groups * math.prod(taps)
        self.need(self.tensor.numel() // channels * depth * outputs <= MOST_PRODUCTS)
        rest = f"{self.maybe_fresh(outputs)}, {strides}, {padding}, dilation={dilation}, groups={groups}"
        if rng.random() < 0.75:
            return f"F.conv{axes}d({self.x}, {self.fresh(outputs, channels // groups, *taps, depth=depth)}, {rest})"
        weight = self.fresh(channels, outputs // groups, *taps, depth=depth)
        extra = [rng.randrange(stride) for stride in strides]
        return f"F.conv_transpose{axes}d({self.x}, {weight}, {rest}, output_padding={extra})"

    def pooling(self) -> str:
        self.need(3 <= self.rank <= 5 and self.dtype.is_floating_point)
        x, axes = self.x, self.rank - 2
        window = ", ".join(str(self._numbers(axes, *options)) for options in ([2, 2, 3, 4], [1, 2, 2, 3], [0, 0, 1]))
        if self.flag():
            return f"F.max_pool{axes}d({x}, {window}, ceil_mode={self.flag()})"
        self.rounds = True
        sizes = [self.rng.choice([1, 3, self.divisor(size)]) for size in self.shape[2:]]
        return self.pick(f"F.avg_pool{axes}d({x}, {window})", f"F.adaptive_avg_pool{axes}d({x}, {sizes})")

    def resampling(self) -> str:
        self.need(3 <= self.rank <= 5 and self.tensor.numel() and self.dtype.is_floating_point)
        blends = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}[self.rank]
        mode = self.pick("nearest", "nearest-exact", *blends, *blends)
        self.rounds = mode in blends
        sizes = [self.rng.randint(1, 2 * size + 1) for size in self.shape[2:]]
        size = self.pick(f"size={sizes}", f"scale_factor={self.rng.choice([2, 2, 4, 3, 1.5, 0.5, 0.7])}")
        return f"F.interpolate({self.x}, {size}, mode='{mode}', align_corners={self.flag() if self.rounds else None})"

    def attention(self) -> str:
        self.need(self.rank == 4 and self.dtype.is_floating_point and self.tensor.numel())
        batch, heads, rows, size = self.shape
        length, shared = self.rng.choice([rows, *SIZES, 300]), self.rng.choice([heads, self.divisor(heads)])
        self.need(batch * heads * rows * length * max(size, 16) <= MOST_PRODUCTS)
        key, value = self.fresh(batch, shared, length, size), self.fresh(batch, shared, length, size)
        outer = self.rng.choice([[], [batch, 1], [1, heads], [batch, heads]])
        mask = self.pick(
            "None",
            "is_causal=True",
            lambda: self.fresh(*outer, rows, length, dtype=torch.bool),
            lambda: self.fresh(*outer, self.rng.choice([1, rows]), length) + ".detach()",
        )
        # torch's CPU kernel scales after its causal mask, so a negative scale gives it NaN.
        scale = self.pick("None", "0.25", "0.1" if mask == "is_causal=True" else "-0.1")
        options = f"scale={scale}, enable_gqa={shared != heads}"
        return f"F.scaled_dot_product_attention({self.x}, {key}, {value}, {mask}, {options})"

    def smooth(self) -> str:
        x = self.x
        return self.pick(
            f"{x}.{self.pick('tanh', 'sigmoid', 'sin', 'cos', 'erf', 'exp', 'expm1')}()",
            f"F.{self.pick('gelu', 'silu', 'softplus', 'mish', 'elu', 'glu')}({x})",
            self.pick(f"F.gelu({x}, approximate='tanh')", f"{x} / 3", f"{x} * 0.3", f"{x} / ({self.y}.square() + 1)"),
        )

    def singular(self) -> str:
        x = self.x
        return self.pick(
            f"{x}.{self.pick('sqrt', 'log', 'log1p', 'log2', 'log10')}()",
            f"({x} + 0).{self.pick('rsqrt()', 'reciprocal()', 'pow(-2)')}",  # the sum leaves only one zero
            f"{x} / ({self.y} + 0)",
            f"{x}.{self.pick('std', 'norm')}(dim={self._axes()})",
        )

    def moment(self) -> str:
        x = self.x
        return self.pick(
            f"{x}.{self.pick('softmax', 'softmax', 'log_softmax')}({self.axis})",
            f"{x}.{self.pick('mean', 'var', 'logsumexp')}({self._axes()}, keepdim={self.flag()})",
            f"torch.mul(*torch.var_mean({x}, {self._axes()}, correction=0))",
            f"F.mse_loss({x}, {x}.flip({self.axis}))",
        )

    def norm(self) -> str:
        self.need(self.rank and self.dtype.is_floating_point and self.tensor.numel())
        x, maybe, eps = self.x, self.maybe_fresh, f"eps={self.pick('0.5', '0.01')}"
        row, channels = self.shape[self.axis :], self.shape[min(1, self.rank - 1)]

        def batch_norm() -> str:
            statistics = f"{self.fresh(channels)}.detach().clone(), {self.fresh(channels)}.detach().abs()"
            return f"F.batch_norm({x}, {statistics}, {maybe(channels)}, {maybe(channels)}, {self.flag()}, {eps})"

        return self.pick(
            lambda: f"F.layer_norm({x}, {x}.shape[{self.axis}:], {maybe(*row)}, {maybe(*row)}, {eps})",
            lambda: f"F.rms_norm({x}, {x}.shape[{self.axis}:], {maybe(*row)}, {eps})",
            lambda: f"F.group_norm({x}, {self.divisor(channels)}, {maybe(channels)}, {maybe(channels)}, {eps})",
            batch_norm,
        )

    def far_from_one(self) -> str:
        """Values whose squares leave float32's range. Results are scaled back, so that the tolerance suits them."""
        self.need(self.dtype in (torch.float32, torch.bfloat16))
        power = self.rng.choice([-100, -70, 62, 70, 100])
        scaled, axis = f"({self.x} * 2.0**{power})", self.axis
        return self.pick(
            f"{scaled}.{self.pick('std', 'mean', 'sum')}({axis}) * 2.0**{-power}",
            f"{scaled}.softmax({axis})",
            f"{scaled}.{self.pick('tanh', 'sigmoid', 'erf')}()",
            f"F.{self.pick('gelu', 'silu', 'mish')}({scaled}) * 2.0**{-power}",
        )
