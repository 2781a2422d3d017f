"""The flags that name a trained model, for the commands that use one."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class OpenFlags:
    run: str
    """A finished run's folder, one of a run's checkpoint-N folders, or a LoRA adapter from elsewhere."""
    model: str | None = None
    """Where the base model is now, if it has moved. Default: the one that the run or the adapter names."""
    allow_changed_base: bool = False
    """Go on even if the base model is not the one that the run was trained on."""
    load_in_4bit: bool | None = None
    """Whether the adapter's base is loaded in 4 bits. Default: as in training; false for an adapter from elsewhere."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the base model. A run that was trained with this flag keeps it."""

    def __post_init__(self) -> None:
        self.run = str(self.run)
