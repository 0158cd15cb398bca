"""Random statements of pypto: operations on whole tensors, and loops over tiles with tails."""

import torch

from fuzz.writer import SIZES, Writer


class PyptoWriter(Writer):
    WEIGHTS = {
        **{"view": 3, "arithmetic": 4, "discrete": 2, "reduction": 2, "move": 2, "product": 2, "write": 2},
        **{"smooth": 2, "tile_loop": 4, "product_loop": 0.7},
    }
    ROUNDING = frozenset({"smooth"})
    SHARP = frozenset({"discrete", "write", "tile_loop", "product_loop"})

    def line(self, kind: str) -> str:
        self.need(self.rank and self.dtype != torch.bool)
        if self.values[self.y].dtype != self.dtype:  # types never mix by themselves
            self.y = self.x
        return super().line(kind)

    def _twin(self) -> str:
        return self.y if self.values[self.y].shape == self.shape else self.x

    def _negative(self, size: int) -> int:
        """If the type allows: pypto refuses a number that is not a value of it, where torch wraps it round."""
        return -size if self.dtype.is_signed else size

    def _window(self) -> tuple[list[int], list[int]]:
        shape = [self.rng.choice([size, self.rng.randint(1, size)]) for size in self.shape]
        return shape, self._offsets(shape)

    def _offsets(self, shape: list[int]) -> list[int]:
        return [self.rng.randint(0, whole - part) for whole, part in zip(self.shape, shape, strict=True)]

    def view(self) -> str:
        x, axis = self.x, self.axis
        return self.pick(
            "pypto.view({}, {}, {})".format(x, *self._window()),
            f"{x}[{':, ' * axis}{self.rng.randrange(self.size)}:]",
            f"{x}[{':, ' * axis}{self.rng.randrange(self.size)}]" if self.rank > 1 else f"{x}[None]",
            f"pypto.permute({x}, {self.rng.sample(range(self.rank), self.rank)})",
            f"pypto.unsqueeze({x}, {axis})",
            f"pypto.reshape(pypto.clone({x}), {list(self.shape[::-1])}) + 0",
        )

    def _combined(self, a: str, b: str) -> str:
        return self.pick(
            f"{a} {self.pick(*'+-')} {b}",
            f"pypto.{self.pick('maximum', 'minimum')}({a}, {self.pick(b, '1')})",
            f"pypto.{self.pick('neg', 'abs', 'relu', 'clone')}({a})",
            f"{a} - pypto.{self.pick('amax', 'amin')}({b}, {self.axis}, True)",
        )

    def arithmetic(self) -> str:
        x, y = self.x, self.y
        return self.pick(
            *[self._combined(x, y)] * 3,
            f"{x} * {self.pick(y, '2')}",
            f"pypto.clamp({x}, {self._negative(1)}, 2)",
            f"pypto.cast({x}, torch.{self.pick('float32', 'float16', 'bfloat16')})",
        )

    def discrete(self) -> str:
        x, y, negative = self.x, self.y, self._negative
        on_this_type = (
            f"pypto.{self.pick('floor', 'ceil', 'trunc', 'round')}({x} / 2)"
            if self.dtype.is_floating_point
            else f"{x} {self.pick('// 2', f'// {negative(3)}', '% 3', f'% {negative(2)}', f'& {y}', f'^ {y}')}"
        )
        return self.pick(
            f"pypto.where({x} {self.pick('<', '>=', '==', '!=')} {y}, {x}, {self.pick(y, '3')})",
            f"pypto.cast(({x} > 0) {self.pick(*'&|')} ({y} < 1), torch.{self.pick('int32', 'int8', 'float32')})",
            f"pypto.where(pypto.arange({self.shape[-1]}) % 3 == 0, {x}, {y})",
            f"pypto.gather({x}, {self.axis}, pypto.cast({self._twin()} > 0, torch.int32))",
            on_this_type,
        )

    def reduction(self) -> str:
        return (
            f"pypto.{self.pick('sum', 'sum', 'amax', 'amin')}({self.x}, {self.axis}, {self.rank == 1 or self.flag()})"
        )

    def move(self) -> str:
        x, axis = self.x, self.axis
        return self.pick(
            f"pypto.concat([{x}, {self.y}], {axis})",
            f"pypto.index_select({x}, {axis}, pypto.arange({self.rng.choice(SIZES)}) * 7 % {self.size})",
            f"pypto.expand_clone({x}[None], {[3, *self.shape]})",
        )

    def product(self) -> str:
        self.need(self.rank > 1 and (self.dtype.is_floating_point or self.dtype == torch.int8))
        left, right, width = self.flag(), self.flag(), self.rng.choice(SIZES)
        depth = self.shape[-2 if left else -1]
        other = self.fresh(*self.shape[:-2], *((width, depth) if right else (depth, width)), depth=depth)
        dtype = self.rng.choice([self.dtype, torch.float32]) if self.dtype.is_floating_point else torch.int32
        return f"pypto.matmul({self.x}, {other}, {dtype}, a_trans={left}, b_trans={right})"

    def write(self) -> str:
        shape, offsets = self._window()
        part = f"pypto.view({self._twin()}, {shape}, {self._offsets(shape)})"
        return f"pypto.assemble({self.pick(part, self._combined(part, part))}, {offsets}, {self.x})"

    def smooth(self) -> str:
        self.need(self.dtype.is_floating_point)
        x = self.x
        return self.pick(
            f"pypto.{self.pick('tanh', 'sigmoid', 'sin', 'cos', 'erf', 'exp')}({x})",
            f"pypto.{self.pick('sqrt', 'rsqrt', 'log', 'reciprocal')}({x} * {x} + 1)",
            f"pypto.softmax({x}, {self.axis})",
            f"{x} - pypto.mean({x}, {self.axis}, True)",
        )

    def _tile(self, name: str, shape: list[int], whole: tuple[int, ...], offsets: list[str]) -> str:
        valid = ", ".join(f"{size} - {offset}" for size, offset in zip(whole, offsets, strict=True))
        return f"pypto.view({name}, {shape}, [{', '.join(offsets)}], [{valid}])"

    def tile_loop(self) -> str:
        """Its iterations may be independent, carry a total, read what earlier ones wrote, or write only sometimes."""
        rng, tile, offsets = self.rng, list(self.shape), ["0"] * self.rank
        kind = self.pick("map", "map", "carry", "recur", "some", "either")
        lines = [f"OUT = pypto.{'tensor' if kind in ('map', 'either') else 'zeros'}({tile}, {self.dtype})"]
        axes = rng.sample(range(self.rank), 1 if kind == "carry" else rng.randint(1, min(2, self.rank)))
        total_shape = [1 if axis == axes[0] else size for axis, size in enumerate(self.shape)]
        if kind == "carry":
            lines.append(f"total_OUT = pypto.zeros({total_shape}, torch.float32)")
        for depth, axis in enumerate(axes):
            tile[axis] = max(rng.choice([1, 2, 4, 16, 24]), self.shape[axis] // 12)
            offsets[axis] = f"i{axis}_OUT"
            lines.append(f"{'    ' * depth}for {offsets[axis]} in pypto.loop(0, {self.shape[axis]}, {tile[axis]}):")
        body = [
            f"a_OUT = {self._tile(self.x, tile, self.shape, offsets)}",
            f"b_OUT = {self._tile(self._twin(), tile, self.shape, offsets)}",
            f"c_OUT = {self._combined('a_OUT', 'b_OUT')}",
        ]

        def store(value: str) -> str:
            return f"pypto.assemble({value}, [{', '.join(offsets)}], OUT)"

        condition = f"with pypto.when({offsets[axes[0]]} % 3 != 1):"
        body += {
            "map": [store(self._combined("c_OUT", "a_OUT"))],
            "carry": [
                f"total_OUT += pypto.sum(pypto.cast(c_OUT > 0, torch.float32), {axes[0]}, True)",
                store(f"pypto.where(total_OUT > {self.shape[axes[0]] // 5}, a_OUT, c_OUT)"),
            ],
            "recur": [store(f"pypto.maximum(c_OUT, pypto.view(OUT, {[1] * self.rank}, {[0] * self.rank}) - 1)")],
            "some": [condition, f"    {store('c_OUT')}"],
            "either": [condition, f"    {store('c_OUT')}", "with pypto.otherwise():", f"    {store('b_OUT')}"],
        }[kind]
        return "\n".join(lines + ["    " * len(axes) + statement for statement in body])

    def product_loop(self) -> str:
        self.need(self.rank == 2 and self.dtype.is_floating_point)
        (rows, depth), width = self.shape, self.rng.choice(SIZES)
        step = max(self.rng.choice([3, 16, 32]), depth // 12)
        left = self._tile(self.x, [rows, step], self.shape, ["0", "k_OUT"])
        right = self._tile(self.fresh(depth, width, depth=depth), [step, width], (depth, width), ["k_OUT", "0"])
        return (
            f"OUT = pypto.zeros({[rows, width]}, torch.float32)\n"
            f"for k_OUT in pypto.loop(0, {depth}, {step}):\n"
            f"    OUT += pypto.matmul({left}, {right}, torch.float32)"
        )
