"""Make a standard transformers model from a run or an adapter, and check it against the trained model.

python -m fa2_recipes.merge --run runs/my-dpo --output_dir my-model
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fa2_recipes import cli
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.upload_flags import UploadFlags
from fa2_recipes.terminal import console


@dataclass(kw_only=True)
class Config(UploadFlags, OpenFlags):
    output_dir: str
    """The folder to make. One that holds anything is refused."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype to store. auto is that of the run's arithmetic, or the next finer one that keeps what was learnt."""


def main(config: Config) -> None:
    # Imported here, so that --help answers at once. These need no torch, so that a refusal does too.
    from fa2_recipes.export import destination, upload
    from fa2_recipes.trained.saved import SavedModel

    run, target = SavedModel(config), Path(config.output_dir).expanduser()
    with destination.new_folder(config.output_dir) as folder:
        repository = upload.prepare(config, target, run.run_folder)
        from fa2_recipes.export import merging, standard_model

        merging.write_card(run, folder, merged_as=standard_model.write(run, folder, config.dtype))
    console.say("finished", f"saved in {config.output_dir}", "bold green")
    upload.push(repository, target)


if __name__ == "__main__":
    cli.run(main, Config)
