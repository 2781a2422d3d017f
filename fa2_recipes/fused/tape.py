"""Records a pass as CUDA graphs, between which the parts that depend on the rows' lengths run as usual.

Attention and a delta net's scan are such parts. All else depends only on the number of tokens, so one recording serves
every micro-batch that is padded to that number.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.attention import delta
from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.layout import Layout
from fa2_recipes.fused.attending import Backward, Kernels
from fa2_recipes.fused.projection import Grads
from fa2_recipes.system import hardware

Step = Callable[[Layout, int], object]
"""Takes the micro-batch's layout, and its number of real tokens."""


class Tape:
    """What is recorded does not run. `play` runs it. Tapes with one `pool` share their memory."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._steps = pool, list[Step]()

    def play(self, layout: Layout, tokens: int) -> None:
        for step in self._steps:
            step(layout, tokens)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, code that waits for the GPU raises a RuntimeError, since it could not be replayed."""
        before = torch.cuda.get_sync_debug_mode()
        # The backward pass must stay on this thread, to end and begin the graphs.
        with torch.cuda.stream(hardware.recording_stream()), torch.autograd.set_multithreading_enabled(False):
            self._begin()
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)
                self._end()

    def between(self, step: Step) -> None:
        """Puts `step` on the tape, between two graphs. It may hold only tensors that `borrowed` gave."""
        self._end()
        self._steps.append(step)
        self._begin()

    @staticmethod
    def borrowed(tensor: Tensor) -> Tensor:
        """The same memory, without keeping it allocated. The recording goes on to reuse it, as a usual pass would."""
        storage = tensor.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        return tensor.new_empty(0).set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Triton may load a kernel meanwhile, and other threads may use the GPU.
        self._graph.capture_begin(self._pool, capture_error_mode="relaxed")

    def _end(self) -> None:
        graph = self._graph
        graph.capture_end()
        self._steps.append(lambda *_: graph.replay())


class Taping:
    """What the blocks need while a pass of theirs is recorded. At most the last `padding` tokens are not real."""

    def __init__(self, tape: Tape, padding: int, seed: Tensor) -> None:
        self.tape, self._padding = tape, padding
        self.seed = seed
        """Holds the seed of the dropout masks whenever the tape plays."""
        self.anchor = torch.empty(0, device=seed.device, requires_grad=True)
        """Stands in for the weights, whose own nodes in autograd belong to another stream."""
        self.grads: Grads = {}

    def kernels(self, choose: Callable[..., Kernels]) -> Callable[..., Any]:
        return lambda *needs: _Attention(self, choose(*needs))

    def scan(self, scan: delta.Scan) -> Any:
        return functools.partial(_Scan.apply, self, scan)

    def written(self, tensor: Tensor) -> Tensor:
        """`tensor`, for a step between the graphs that fills its real tokens. The padding is zero."""
        tensor[-self._padding :].zero_()
        return self.tape.borrowed(tensor)


class _Attention:
    """Stands in for `Kernels`."""

    def __init__(self, taping: Taping, kernels: Kernels) -> None:
        self._taping, self._kernels = taping, kernels

    def forward(self, query: Tensor, key_value: Tensor, _: Layout, options: Options) -> Tensor:
        taping, kernels, out = self._taping, self._kernels, query.new_empty(query.shape)
        q, kv, y = taping.tape.borrowed(query), taping.tape.borrowed(key_value), taping.written(out)
        taping.tape.between(lambda layout, n: y[:n].copy_(kernels.forward(q[:n], kv[:n], layout, options)))
        return out

    def with_backward(
        self, query: Tensor, key_value: Tensor, _: Layout, options: Options, parts: int
    ) -> tuple[Tensor, Backward]:
        taping, kernels, out, pending = self._taping, self._kernels, query.new_empty(query.shape), list[Backward]()
        q, kv, y = taping.tape.borrowed(query), taping.tape.borrowed(key_value), taping.written(out)

        def attend(layout: Layout, n: int) -> None:
            result, backward = kernels.with_backward(q[:n], kv[:n], layout, options, parts)
            y[:n].copy_(result.detach())
            pending[:] = [backward]

        # The backward pass reads the inputs again, so they stay allocated until then.
        def backward(d_out: Tensor, d_query: Tensor, d_key_value: Tensor, _inputs: Any = (query, key_value)) -> None:
            dy, dq, dkv = taping.tape.borrowed(d_out), taping.written(d_query), taping.written(d_key_value)
            taping.tape.between(lambda _, n: pending.pop()(dy[:n], dq[:n], dkv[:n]))

        taping.tape.between(attend)
        return out, backward


class _Scan(torch.autograd.Function):
    """Stands in for a `delta.Scan` whose filters are frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        taping: Taping,
        scan: delta.Scan,
        qkv: Tensor,
        filters: Tensor,
        decay: Tensor,
        beta: Tensor,
        *rest: Any,
    ) -> Tensor:
        heads, has_backward, pending = rest[0], any(ctx.needs_input_grad), list[Any]()
        out = qkv.new_empty(heads.split(qkv)[2].shape)
        sources, y = [taping.tape.borrowed(one) for one in (qkv, decay, beta)], taping.written(out)

        def step(layout: Layout, n: int) -> None:
            inputs = [one[:n].detach().requires_grad_(has_backward) for one in sources]
            with torch.set_grad_enabled(has_backward), torch.autocast(y.device.type, enabled=False):
                result = scan(inputs[0], filters, inputs[1], inputs[2], heads, layout)
            y[:n].copy_(result.detach())
            pending[:] = [(result, inputs)] * has_backward

        taping.tape.between(step)
        ctx.taping, ctx.pending = taping, pending
        ctx.save_for_backward(qkv, decay, beta)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        taping, pending, grads = ctx.taping, ctx.pending, [one.new_empty(one.shape) for one in ctx.saved_tensors]
        dy, targets = taping.tape.borrowed(d_out), [taping.written(one) for one in grads]

        def step(_: Layout, n: int) -> None:
            result, inputs = pending.pop()
            for target, grad in zip(targets, torch.autograd.grad(result, inputs, dy[:n]), strict=True):
                target[:n].copy_(grad)

        taping.tape.between(step)
        return None, None, grads[0], None, grads[1], grads[2], None, None, None
