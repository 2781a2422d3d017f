"""The three values of --method: what trains, how the base is stored, and what is saved."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    name: str
    title: str
    has_adapter: bool
    """Whether an adapter trains and is saved, on a frozen base. Otherwise every weight trains and is saved."""
    quantizes_base: bool
    """Whether the base's linear layers and experts are held in 4 bits."""
    merged_from: str
    """What `merge` makes a standard model of."""


QLORA = Method("qlora", "QLoRA", True, True, "the dequantized 4-bit base plus the adapter")
LORA = Method("lora", "LoRA", True, False, "the base plus the adapter")
FULL = Method("full", "all weights", False, False, "the trained weights")
METHODS = {method.name: method for method in (QLORA, LORA, FULL)}
