"""The forms in which a linear layer's frozen weight is stored. The blocks multiply by its dense form, in a buffer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fa2_recipes.models.eight_bit import EightBitLinear

if TYPE_CHECKING:
    from fa2_recipes.ops.fp8 import Rounded


class Frozen:
    """A weight that is stored dense. Each other form is a subclass, listed in `FORMS`."""

    @staticmethod
    def holds(layer: Any) -> bool:
        return True

    @staticmethod
    def nbytes(count: int, dtype: torch.dtype) -> float:
        """The memory of `count` weights, in a run whose arithmetic is in `dtype`."""
        return count * dtype.itemsize

    @staticmethod
    def writer(layers: list[Any], cells: list[Tensor]) -> Callable[[], object]:
        """A function that writes the dense form of each layer's weight into its cell."""
        from fa2_recipes.ops.cell_copy import writer

        return writer(cells, [layer.weight for layer in layers])

    @staticmethod
    def fp8_writer(layers: list[Any], cells: list["Rounded"]) -> Callable[[], object]:
        """As `writer`, but in FP8. Only the cells' values are overwritten between two calls, not their scales."""
        from fa2_recipes.ops import fp8

        return lambda: [fp8.fill(layer.weight, None, cell) for layer, cell in zip(layers, cells, strict=True)]


class FourBit(Frozen):
    """bitsandbytes' NF4 or FP4."""

    @staticmethod
    def holds(layer: Any) -> bool:
        return _quant_state(layer) is not None

    @staticmethod
    def nbytes(count: int, dtype: torch.dtype) -> float:
        # Two weights a byte, and a byte of scale for each 64.
        return count * (0.5 + 1 / 64)

    @staticmethod
    def writer(layers: list[Any], cells: list[Tensor]) -> Callable[[], object]:
        from fa2_recipes.ops.nf4 import dequantizer

        return dequantizer(_jobs(layers, cells))

    @staticmethod
    def fp8_writer(layers: list[Any], cells: list["Rounded"]) -> Callable[[], object]:
        from fa2_recipes.ops import fp8, nf4

        # The scales are found once, so that later the weights need not be dense.
        for layer, cell in zip(layers, cells, strict=True):
            dense = cell.values.new_empty(cell.values.shape, dtype=_quant_state(layer).dtype)
            FourBit.writer([layer], [dense])()
            fp8.fill(dense, None, cell)
            del dense
        return nf4.dequantizer(_jobs(layers, [cell.values for cell in cells]), [cell.scales for cell in cells])


class EightBit(Frozen):
    """FP8 with a scale for each output."""

    @staticmethod
    def holds(layer: Any) -> bool:
        return isinstance(layer, EightBitLinear)

    @staticmethod
    def nbytes(count: int, dtype: torch.dtype) -> float:
        return count

    @staticmethod
    def writer(layers: list[Any], cells: list[Tensor]) -> Callable[[], object]:
        return lambda: [cell.copy_(layer.dense()) for layer, cell in zip(layers, cells, strict=True)]

    @staticmethod
    def fp8_writer(layers: list[Any], cells: list["Rounded"]) -> Callable[[], object]:
        for layer, cell in zip(layers, cells, strict=True):
            cell.scales.copy_(layer.scales)
        return Frozen.writer(layers, [cell.values.view(torch.uint8) for cell in cells])


FORMS = (FourBit, EightBit, Frozen)


def form_of(layer: Any) -> type[Frozen]:
    return next(form for form in FORMS if form.holds(layer))


def writer_of(layer: Any) -> Callable[..., Callable[[], object]]:
    """The `writer` of the layer's form."""
    return form_of(layer).writer


def as_stored(layer: Any) -> tuple[Tensor, Any]:
    """The layer's weight, and its quantization state if that is in 4 bits."""
    return layer.weight.data, _quant_state(layer)


def _jobs(layers: list[Any], cells: list[Tensor]) -> list[tuple[Tensor, Any, Tensor]]:
    return [(*as_stored(layer), cell) for layer, cell in zip(layers, cells, strict=True)]


def _quant_state(layer: Any) -> Any:
    # FSDP replaces the parameter by a plain one, which leaves only the layer's own copy.
    return getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)
