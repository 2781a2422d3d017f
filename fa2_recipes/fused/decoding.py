"""The blocks' form for a decoding step, which has few tokens and is recorded once and replayed many times.

It is a shallow copy of each block with other projections and another loader, so the block's own code still runs.
"""

import copy
from typing import Any

from torch import Tensor

from fa2_recipes.fused import frozen
from fa2_recipes.fused.block import Block
from fa2_recipes.fused.buffers import Loader
from fa2_recipes.fused.experts_block import ExpertsBlock
from fa2_recipes.fused.projection import Memo, Projection, Wide
from fa2_recipes.ops import decoding_input, glu, stored_product, tiles
from fa2_recipes.ops.rms_norm import Norm
from fa2_recipes.system import hardware


def form_of(part: Any, adapted: bool | Tensor, as_stored: bool) -> Any:
    """With `as_stored`, a block multiplies by the stored weights, and its buffers get only the adapter."""
    part = copy.copy(part)
    if isinstance(part, Block):
        part.first, part.last = (_Projection(one, adapted, as_stored) for one in (part.first, part.last))  # type: ignore[assignment]
        part.loader = _Loader(part.loader, as_stored)  # type: ignore[assignment]
    elif isinstance(part, ExpertsBlock):
        part.first, part.last = copy.copy(part.first), copy.copy(part.last)
        for stack in (part.first, part.last):
            stack.loader = _Loader(stack.loader, as_stored=False)
    return part


def can_read_stored(projection: Any) -> bool:
    """Whether `ops.stored_product` can take the place of a projection's dense buffer."""
    if type(projection) is not Projection or not tiles.suits(hardware.device(), projection.dtype):
        return False
    bases = [member.base for member in projection.members]
    is_known = all(frozen.form_of(base) is not frozen.EightBit and not base.weight.requires_grad for base in bases)
    return is_known and stored_product.suits([frozen.as_stored(base) for base in bases], projection.inputs)


class _Loader:
    """The trained weights do not change while the model generates, so they are not written again."""

    def __init__(self, loader: Loader, as_stored: bool) -> None:
        self._loader, self._as_stored = loader, as_stored

    def load(self, *, refresh: bool) -> None:
        self._loader.load(refresh=False, frozen=not self._as_stored)


class _Projection:
    def __init__(self, projection: Projection, adapted: bool | Tensor, as_stored: bool) -> None:
        self._projection, self._adapted = projection, adapted
        self._stored = [frozen.as_stored(member.base) for member in projection.members] if as_stored else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._projection, name)

    def fill(
        self, x: Wide, rows: Tensor, norm: Norm | None, copy: Tensor | None, memo: Memo, gelu: bool = False
    ) -> None:
        """A step works in place, so it is never asked for a `copy`."""
        factors = self._adapted if isinstance(self._adapted, Tensor) else None
        is_adapted = self.rank and x.low is not None
        if is_adapted and len(rows) <= decoding_input.MOST_ROWS:
            decoding_input.fill(rows, norm, gelu, self.a, self.scale, factors, x.values, x.low)
            return
        if rows.shape == x.values.shape:
            self._projection.fill(x, rows, norm, None, memo)
        else:
            glu.forward(rows, x.values, gelu)
            self._projection.lower(x, memo)
        if is_adapted and factors is not None:
            x.low.mul_(factors)

    def input_from(self, source: Tensor, memo: Memo, adapted: bool, gelu: bool) -> Wide:
        x = Wide.empty(source, len(source), self.inputs, self.spare if adapted and self.rank else 0, self.dtype)
        self.fill(x, source, None, None, memo, gelu)
        return x

    def forward(self, x: Wide, memo: Memo, out: Tensor | None = None) -> Tensor:
        if self._stored is None:
            return self._projection.forward(x, memo, out)
        out = x.values.new_empty(len(x.values), self.outputs) if out is None else out
        self._multiply(x, None, out)
        return out

    def add_to(self, residual: Tensor, x: Wide, memo: Memo, out: Tensor) -> None:
        if self._stored is None:
            self._projection.add_to(residual, x, memo, out)
        else:
            self._multiply(x, residual, out)

    def _multiply(self, x: Wide, residual: Tensor | None, out: Tensor) -> None:
        assert self._stored is not None
        stored_product.multiply(x.values, self._stored, x.low if self.rank else None, self.b, self.bias, residual, out)
