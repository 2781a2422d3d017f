"""The flags that upload a command's result to the Hugging Face Hub."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class UploadFlags:
    push_to_hub: bool = False
    """Upload the model's files and its card once they are saved. Rows of your data are never uploaded."""
    hub_model_id: str | None = None
    """The repository to upload to, as NAME or OWNER/NAME. Default: the name of the output folder.
    Weights that another run put in a repository are replaced only if this flag names it."""
    hub_private_repo: bool = True
    """Upload to a private repository. false makes a new one public, and allows one that is public already."""
