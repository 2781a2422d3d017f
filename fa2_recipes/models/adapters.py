"""Checks LoRA settings against a model's modules, and puts an adapter on it."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.inheritance import needs_dense_base
from fa2_recipes.errors import InputError, did_you_mean, require
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.lookup import hub
from fa2_recipes.models import (
    adapter_names,
    adapter_weights,
    expert_adapter,
    expert_products,
    experts,
    four_bit_experts,
    vision_tower,
    vocabulary,
)
from fa2_recipes.precision.policy import four_bit_layers, four_bit_stacks
from fa2_recipes.stored import identity

_IN_EXPERTS = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")


def attach(
    model: PreTrainedModel, lora: LoraConfig, stored: dict[str, Tensor] | None = None, ids: Sequence[int] = ()
) -> PeftModel:
    """`model` with a trainable adapter that has its first values.

    Its embeddings get as many rows as the `stored` tensors of an adapter have, and at least rows for the tokens `ids`.
    """
    lora = copy.deepcopy(lora)
    lora.base_model_name_or_path = None
    lora.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    if vision_tower.is_among(model, stored or lora.target_modules or ()):
        vision_tower.attach(model)
    adapter_names.fit_settings(lora, model)
    rows = adapter_weights.token_rows(stored or {}, model) or model.config.get_text_config().vocab_size
    vocabulary.resize(model, max([rows, *(token + 1 for token in (*ids, *vocabulary.trained_ids(lora)))]))
    for name, *_ in (*four_bit_layers(model), *four_bit_stacks(model)):
        if expert_adapter.is_inside(name, lora.modules_to_save or ()):
            raise InputError(f"The adapter trains {name} whole, so that cannot be 4-bit.", "Take --method lora.")
    # A model without weights has none that PEFT could decompose.
    start = True if model.device.type == "meta" and needs_dense_base(lora.init_lora_weights) else lora.init_lora_weights
    with four_bit_experts.placeholders(model), overridden((lora, "init_lora_weights", start)):
        adapted = get_peft_model(model, lora)
    expert_products.install(model)
    if any(experts.modules(model)):
        # PEFT shortens the list to names such as `down_proj`. When it loads them, it takes them for the experts' too.
        lora.target_modules = set(adapted.base_model.targeted_module_names)
    vocabulary.expose_bias(model)
    return adapted


def require_dense_base(lora: LoraConfig, fix: str) -> None:
    """For a base that is to be quantized: raises if PEFT must first take the adapter's start out of its weights."""
    cause = f"The adapter was started with {lora.init_lora_weights}, which needs the base's 16-bit weights."
    require(not needs_dense_base(lora.init_lora_weights), cause, fix)


def new(config: TrainConfig, skeleton: PreTrainedModel) -> LoraConfig:
    """The settings of a new adapter. Raises if the flags do not fit the model."""
    targets = [name for word in config.lora_target_modules for name in word.split(",") if name]
    whole = list(config.lora_modules_to_save)
    head = skeleton.get_output_embeddings()
    modules = dict(skeleton.named_modules())
    unfit = _unfit_layers(skeleton) if "all-linear" in targets else []
    # PEFT's own `all-linear` takes the experts and the routers in some families, and neither in others.
    is_old = config.takes_library_defaults
    has_experts = any(experts.modules(skeleton)) and not is_old
    on_experts = {} if is_old else expert_adapter.fields(config, skeleton, targets)
    unfit += [] if is_old else experts.router_layers(skeleton)
    if on_experts:
        targets = [target for target in targets if target != expert_adapter.TARGET]
    if "all-linear" in targets and (len(targets) > 1 or has_experts or config.train_vision):
        linear = (name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D))
        others = [target for target in targets if target != "all-linear"]
        targets = others + [name for name in linear if modules[name] is not head and name not in (*unfit, "score")]
    if targets != ["all-linear"]:
        kinds = (nn.Linear, Conv1D, nn.Embedding)
        layers = [name for name, module in modules.items() if isinstance(module, kinds) and module is not head]
        if any(modules.get(name) is head for name in targets if name in modules):
            raise InputError("TRL cannot train LoRA on the output head.", "Use --lora_modules_to_save lm_head.")
        ends = {name.rpartition(".")[2] for name in layers}
        for target in (one for one in targets if has_experts and one in _IN_EXPERTS and one not in ends):
            cause = f"--lora_target_modules names {target!r}, which this model has only inside its stacks of experts."
            raise InputError(cause, f"Write `{expert_adapter.TARGET}` in place of the names of their projections.")
        _check_names("lora_target_modules", targets, layers + [expert_adapter.TARGET] * has_experts)
        if config.train_vision or (has_experts and expert_adapter.is_ruled_out(config)):
            # PEFT would take a short name such as `down_proj` for a tower's too, and in some families for the experts'.
            targets = [name for name in layers if vocabulary.is_among(name, targets)]
    if config.train_vision:
        linear_layers, matrices = vision_tower.lora_targets(skeleton)
        targets += linear_layers
        if matrices:
            cause = "PEFT cannot apply --use_dora or --lora_dropout to this model's projector, which is a bare matrix."
            require(not (config.use_dora or config.lora_dropout), cause, "Leave these out, or --train_vision.")
            on_experts["target_parameters"] = matrices
    owners = [name for name, module in modules.items() if next(module.parameters(), None) is not None]
    _check_names("lora_modules_to_save", whole, owners)
    tied = [name for name, module in modules.items() if module in (head, skeleton.get_input_embeddings())]
    is_tied = head is not None and head.weight is skeleton.get_input_embeddings().weight
    return LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_dora=config.use_dora,
        use_rslora=config.use_rslora,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        exclude_modules=unfit if unfit and targets == ["all-linear"] else None,
        modules_to_save=whole or None,
        ensure_weight_tying=is_tied and any(vocabulary.is_among(name, whole) for name in tied),
        **on_experts,
    )


def _unfit_layers(skeleton: PreTrainedModel) -> list[str]:
    """Linear layers that `all-linear` must leave out."""
    is_wrapper = skeleton.config.get_text_config() is not skeleton.config
    text = set((skeleton.get_decoder() if is_wrapper else skeleton).modules())
    return [
        name
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Linear) and module is not skeleton.get_output_embeddings()
        # Text never reaches a vision tower, a router returns more than its product, and Mamba's kernel skips the call.
        if module not in text
        or "Router" in type(module).__name__
        or (
            name.endswith((".out_proj", ".dt_proj"))
            and "Mixer" in type(skeleton.get_submodule(name.rpartition(".")[0])).__name__
        )
    ]


def _check_names(flag: str, targets: list[str], names: list[str]) -> None:
    """PEFT complains only when no target at all matches."""
    known = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()} - {""})
    for target in targets:
        if not any(vocabulary.is_among(name, [target]) for name in names):
            fix = f"{did_you_mean(target, known)} This model has: {', '.join(known)}."
            raise InputError(f"--{flag} names {target!r}, which matches no such module.", fix.strip())


def check_base(config: TrainConfig) -> None:
    """Raises if --adapter names another base than the one that is given, unless --allow_changed_base takes that."""
    if hub.is_recorded_base(config):
        return
    given, named = hub.base_name(config), hub.adapter_settings(str(config.adapter)).get("base_model_name_or_path")
    if not named or named == given:
        return
    theirs, ours = Path(named), Path(given)
    if theirs.is_dir() and ours.is_dir():
        is_same = theirs.samefile(ours) or identity.checksum(theirs) == identity.checksum(ours)
    else:
        # Of a folder that is gone, the name says nothing. A snapshot's path holds the name on the Hub.
        is_gone = theirs.is_absolute() and not theirs.exists() and theirs.parent.name != "snapshots"
        is_same = not is_gone and _model_name(theirs) == _model_name(ours)
    if not is_same:
        identity.refuse(f"{config.adapter} was made for {named}, not for {given}.", config.allow_changed_base)


def _model_name(path: Path) -> str:
    """Without its owner, and the same for a model and for its edition in 4 bits."""
    # A snapshot in the Hub's cache lies in models--OWNER--NAME/snapshots/COMMIT.
    last = path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.resolve().name
    return re.sub(r"(-unsloth)?-(bnb-)?4bit$", "", last.lower())
