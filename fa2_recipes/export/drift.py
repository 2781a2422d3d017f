"""How far an exported model is from the trained one (the drift), and how far training moved that (the effect).

Everything computes in fp32, a layer at a time, so the drift is that of the stored weights alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoConfig, AutoTokenizer

from fa2_recipes import data
from fa2_recipes.attention.interface import without_misleading_warnings
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.errors import GuardError
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.export import image_checks
from fa2_recipes.generation.answering import positions
from fa2_recipes.models import classes, towers
from fa2_recipes.models.weights import usual_attention
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console
from fa2_recipes.trained.variants import BASE, START, TUNED, Variants

# The drift, as a share of training's effect, above which the check fails.
_MUCH = 0.25
# Other prompts than these few need some room.
_MOST_IN_FP16 = torch.finfo(torch.float16).max / 4
_AGAINST = {BASE: "the base model", START: "the adapter that the run went on from"}
_PROBES = (
    (
        "Why is the sky blue?",
        "Air scatters short waves of light more than long ones, so blue reaches us from all sides.",
    ),
    ("A box holds 12 eggs. How many are in 7 boxes?", "Seven boxes hold 7 * 12 = 84 eggs. The answer is 84."),
    ("Write a Python function that reverses a string.", "def reverse(text):\n    return text[::-1]"),
    (
        "My order has not come yet. What can I do?",
        "I am sorry to hear that. Please send me its number, and I will look.",
    ),
)


class Probe:
    """Holds the outputs of the loaded models on a few fixed chats, so that those can be freed before the check.

    For a run with images, one more chat has a drawn image.
    """

    def __init__(self, variants: Variants) -> None:
        self._run, self._head, tokenizer = variants.run, variants.run.objective.head, variants.tokenizer
        self._attention = usual_attention(variants.model.config)
        self._rows = []
        for question, answer in _PROBES:
            prompt, said = data.answer_ids(tokenizer, [{"role": "user", "content": question}], answer)
            ids = (prompt + said)[-positions(variants.model) :]
            start = max(len(ids) - len(said), 1)
            self._rows.append(Row([TokenSequence.of(ids[:start], ids[start:])]))
        self._with_image = variants.sequence(image_checks.chat()) if self._run.data_config().has_images else None
        if self._with_image:
            self._rows.append(Row([variants.sequence(image_checks.chat(), image_checks.ANSWER)]))
        with variants.loaded(TUNED) as model, _largest_outputs() as peaks:
            self._outputs = {TUNED: self._output(model)}
        self.fits_fp16 = max(peaks) < _MOST_IN_FP16
        """Whether the tuned model's activations stay well within the range of fp16."""
        for name in [BASE, START] if variants.find_start() else [BASE]:
            with variants.loaded(name) as model:
                self._outputs[name] = self._output(model)

    def effects(self) -> dict[str, float]:
        """The distance of the tuned model from each of the others."""
        return {name: self._distance(output) for name, output in self._outputs.items() if name != TUNED}

    def drift(self, folder: Path) -> float:
        """The distance of the tuned model from the one in `folder`, loaded by plain transformers."""
        trusted = self._run.trust_remote_code
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        with without_misleading_warnings("LOAD REPORT"):
            model, report = classes.model_class(architecture, self._head).from_pretrained(
                folder,
                dtype="auto",
                attn_implementation=self._attention,
                trust_remote_code=trusted,
                use_kernels=False,
                output_loading_info=True,
            )
        unexpected = (name for name in report["unexpected_keys"] if towers.is_text(model, name))
        if odd := sorted({*report["missing_keys"], *unexpected}):
            raise GuardError(f"The merged model does not load whole: see {odd[0]}.", "Use the run without merging.")
        if self._with_image:
            image_checks.check_processor(folder, self._run, self._with_image)
        if self._head.writes_text:
            return self.distance_to(model)
        # A server gets a chat as text, and scores the last token that the folder's template and tokenizer make of it.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        chats = [[{"role": "user", "content": one}, {"role": "assistant", "content": other}] for one, other in _PROBES]
        served = [ids[-positions(model) :] for ids in tokenizer.apply_chat_template(chats, return_dict=False)]
        return self._distance(self._output(model, [Row([TokenSequence.of(ids[:1], ids[1:])]) for ids in served]))

    def distance_to(self, model: nn.Module) -> float:
        """The distance of the tuned model from `model`."""
        return self._distance(self._output(model))

    def report(self, change: str, drift: float) -> bool:
        """Prints the effects, and the `drift` that `change` caused. Returns whether that is small beside them."""
        reward, effects = not self._head.writes_text, self.effects()

        def shown(distance: float) -> str:
            return f"{distance:.3g}" if reward else f"{100 * distance:.3g}%"

        what = "a reward" if reward else "the next token's probabilities"
        for name, effect in effects.items():
            console.say("effect", f"training moved {what} by {shown(effect)} from {_AGAINST[name]}")
        # The run's own effect is that since its start, and may be far below that of the adapter which it went on from.
        effect = effects.get(START, effects[BASE])
        share = f", {drift / effect:.1%} of the run's effect" if effect else ""
        console.say("drift", f"{change} moved {'it' if reward else 'them'} by {shown(drift)}{share}")
        return drift <= _MUCH * effect

    def _output(self, model: nn.Module, rows: list[Row] | None = None) -> Tensor:
        """The rewards, or else the next token's probabilities at each position of the answers."""
        is_score = not self._head.writes_text
        # The stock modules compute, since a server has no others.
        forward = Forward(model, torch.float32, ForwardSettings(self._head, fast=False, images=bool(self._with_image)))
        with torch.no_grad(), in_fp32(model):
            found = (forward.log_probs if is_score else forward.stock_logits)(rows or self._rows)
        values = torch.cat([one.cpu() for (one,) in found])
        return values[:, None] if is_score else values.softmax(-1)

    def _distance(self, output: Tensor) -> float:
        """The mean change of a reward, or the mean share of the probability that went to other tokens."""
        return float((output - self._outputs[TUNED]).abs().sum(-1).mean()) / (2 if self._head.writes_text else 1)


@contextmanager
def _largest_outputs() -> Iterator[list[float]]:
    """Yields a list that gets the largest finite magnitude in each output of any module, a frozen tower's too."""
    peaks: list[float] = []

    def note(_module: nn.Module, _inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(values) and values.is_floating_point() and values.numel():
            peaks.append(float(values.nan_to_num(0, 0, 0).abs().max()))

    with register_module_forward_hook(note):
        yield peaks


@contextmanager
def in_fp32(model: nn.Module) -> Iterator[None]:
    """Each layer's weights are fp32 and on the device while it runs, and all others throughout."""
    device = hardware.device()
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    nested = {inner for stack in stacks for layer in stack for inner in layer.modules()}
    layers = [layer for stack in stacks if stack not in nested for layer in stack]
    held: dict[Tensor, Tensor] = {}

    def widen(weights: Any) -> None:
        for weight in weights:
            if weight.is_floating_point() and not hasattr(weight, "quant_state"):
                held[weight], weight.data = weight.data, weight.data.to(device, torch.float32)

    def put_back(weights: Any) -> None:
        for weight in weights:
            weight.data = held.pop(weight, weight.data)

    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    widen(set(model.parameters()) - {weight for layer in layers for weight in layer.parameters()})
    with ExitStack() as stack:
        stack.callback(lambda: put_back(list(held)))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda module, _: widen(module.parameters())))
            stack.enter_context(layer.register_forward_hook(lambda module, *_: put_back(module.parameters())))
        yield
