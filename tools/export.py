"""`whiffletree export`"""

import sys
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from whiffletree.engine.config import ExportForm, StoredType
from whiffletree.proxy.errors import InputError
from whiffletree.tools.script import run_script


class _Flags(Struct, frozen=True):
    run_dir: Annotated[str, Meta(description="The folder of the run to export.")] = ""
    format: Annotated[
        Literal["huggingface", "atif"],
        Meta(
            description="Whether to export a model, as a Hugging Face folder, or the episodes, as "
            "ATIF files."
        ),
    ] = "huggingface"
    step: Annotated[
        str,
        Meta(
            description="The checkpoint to export: a step's number, `latest`, or `best` by its "
            "evaluation."
        ),
    ] = "latest"
    base_model: Annotated[
        str, Meta(description="The base model of a LoRA run, if it has moved since the run.")
    ] = ""
    out: Annotated[
        str,
        Meta(
            description="The new folder to write; by default, export/ or atif/ in the run's folder."
        ),
    ] = ""
    export_dtype: Annotated[
        StoredType, Meta(description="The number type in which the exported weights are stored.")
    ] = "float32"
    export_as: Annotated[
        ExportForm,
        Meta(
            description="Whether a LoRA run is exported as a whole model or as an adapter for PEFT."
        ),
    ] = "merged"


def _export(flags: _Flags) -> None:
    """Writes a checkpoint of a run as a Hugging Face folder, or its episodes as ATIF."""
    if not flags.run_dir:
        raise InputError("--run_dir: name the folder of a run")
    if flags.step not in ("latest", "best") and not flags.step.isdecimal():
        raise InputError(f"--step={flags.step}: give a step's number, `latest` or `best`")
    if flags.format == "atif" and flags.step != "latest":
        raise InputError("--step: picks a model, and --format=atif writes every step's episodes")
    from whiffletree.rollout.filesystem import place_of
    from whiffletree.rollout.store.run_folder import RunFolder

    run = RunFolder(flags.run_dir)
    usual = run.path / "atif" if flags.format == "atif" else run.export
    out = place_of(flags.out) if flags.out else usual
    if flags.format == "atif":
        from whiffletree.rollout.store.atif import export_trajectories

        print(f"{export_trajectories(run, out)} trajectories are in {out}")
    else:
        from whiffletree.engine.runtime.export import export_run

        form = flags.export_dtype, flags.export_as
        print(f"Step {export_run(run, out, *form, flags.step, flags.base_model)} is in {out}")


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _export, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
