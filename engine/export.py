"""A trained model as a Hugging Face folder that renders and stops as training did."""

import contextlib
import dataclasses
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from whiffletree.engine import adapters
from whiffletree.engine.architecture import (
    EXPORT_STAMP,
    EXPORT_VERSION,
    Adapter,
    Architecture,
    locate,
)
from whiffletree.engine.checkpoints import Checkpoints
from whiffletree.engine.mesh import make_mesh
from whiffletree.engine.model import Decoder, base_table
from whiffletree.engine.policy import OpenPolicy
from whiffletree.engine.settings import ExportForm, StoredType
from whiffletree.engine.weights import (
    abstract_decoder,
    reading,
    save_weights,
    wait_for_all,
    write_weights,
)
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.run_folder import RunFolder
from whiffletree.rollout.storage import (
    COMMITTED,
    Place,
    local_copy,
    names_in,
    place_of,
    whole_folder,
)

log = logging.getLogger(__name__)


def describe_model(policy: OpenPolicy, temperature: float, out: Place) -> None:
    """Writes all of an export but its weights."""
    generation = {
        "do_sample": True,
        "temperature": temperature,
        "top_p": 1.0,
        "eos_token_id": sorted(policy.codec.stop_ids),
        "pad_token_id": policy.codec.tokenizer.pad_token_id,
    }
    with whole_folder(out) as folder:
        policy.codec.tokenizer.save_pretrained(folder)
        shutil.copyfile(policy.folder / "config.json", folder / "config.json")
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def describe_adapter(adapter: Adapter, model: str, policy: OpenPolicy, run: RunFolder) -> None:
    """Adds to the run's description, which must then say where the base is."""
    if policy.keep_alive:  # made on the spot, and gone when the run ends
        with whole_folder(run.path / "base") as folder:
            shutil.copytree(policy.folder, folder, dirs_exist_ok=True)
        model = str(run.path / "base")
    elif Path(model).expanduser().is_dir():
        model = str(policy.folder.resolve())
    with local_copy(run.model) as described, whole_folder(run.model) as folder:
        shutil.copytree(described, folder, dirs_exist_ok=True)
        adapters.write_config(adapter, model, folder)


def export_model(
    model: Decoder, description: Place, out: Place, dtype: StoredType, form: ExportForm = "merged"
) -> None:
    """Every process must call it."""
    with local_copy(description) as described, _described(described, out, dtype, form) as folder:
        if form == "adapter":
            base_name = None if jax.process_index() else adapters.read_config(described)[1]
            adapters.save_adapter(model, folder, dtype, base_name)
        else:
            save_weights(model, folder, dtype)


@contextlib.contextmanager
def _described(
    description: Path, out: Place, dtype: StoredType, form: ExportForm
) -> Iterator[Path]:
    """A folder that lacks only its weights, and becomes `out` once it has them."""
    if jax.process_index():
        yield description  # only process 0 writes
    else:
        with whole_folder(out) as folder:
            # Loaders tell an adapter from a whole model by which configuration is there.
            other = shutil.ignore_patterns(adapters.CONFIG if form == "merged" else "config.json")
            shutil.copytree(description, folder, ignore=other, dirs_exist_ok=True)
            (folder / EXPORT_STAMP).write_text(json.dumps({"format_version": EXPORT_VERSION}))
            if (generation := folder / "generation_config.json").exists():
                # No top-k: SGLang refuses 0, and transformers refuses -1 and reads none as 50.
                _amend(generation, top_k=Architecture.read(description).vocabulary)
            if form == "merged":  # before 4.56, transformers reads only `torch_dtype`
                _amend(folder / "config.json", dtype=dtype, torch_dtype=dtype)
            yield folder
    wait_for_all()


def _amend(path: Path, **fields: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields, indent=2))


def export_run(
    run: RunFolder,
    out: Place,
    dtype: StoredType,
    form: ExportForm = "merged",
    step: int | None = None,
) -> int:
    """Exports a checkpoint, or the latest, holding one weight at a time, and returns its step."""
    run.settings("train")
    if out != run.export and (out.is_file() or names_in(out)):
        raise InputError(f"--out={out}: exists and is not an empty folder")
    with Checkpoints(run.checkpoints) as checkpoints, contextlib.ExitStack() as stack:
        if step is None and (step := checkpoints.latest) is None:
            raise InputError(f"{run.path}: the run has no checkpoint yet")
        described = stack.enter_context(local_copy(run.model))
        (adapter, base_name), mesh = adapters.read_config(described), make_mesh("data=1")
        architecture = dataclasses.replace(Architecture.read(described), adapter=adapter)
        if form == "adapter":
            if adapter is None:
                raise InputError(f"--export_as=adapter: {run.path} was trained without LoRA")
            export_model(checkpoints.weights(step, architecture, mesh), described, out, dtype, form)
            return step
        trained, frozen = abstract_decoder(architecture, mesh), base_table(architecture)
        if adapter:
            load = stack.enter_context(reading(locate(base_name), architecture, mesh, "float32"))

        def weight(name: str) -> jax.Array:
            if name in trained.weights:
                return checkpoints.weight(step, name, trained.weight(name))
            checkpoints.check_base(step, name, base := load(frozen[name]))
            return base

        with _described(described, out, dtype, form) as folder:
            write_weights(architecture, weight, folder, dtype)
    return step


@contextlib.contextmanager
def loadable(model: str) -> Iterator[str]:
    """A run, or one of its checkpoints, as a temporary export. Any other name stays as it is."""
    place = place_of(model)
    is_checkpoint = place.parent.name == "checkpoints" and place.name.isdecimal()
    run = RunFolder(place.parent.parent if is_checkpoint else place)
    if not model or "run.json" not in names_in(run.path):
        yield model
        return
    steps = [
        int(name)
        for name in names_in(run.checkpoints)
        if name.isdecimal() and COMMITTED in names_in(run.checkpoints / name)
    ]
    if is_checkpoint and int(place.name) not in steps:
        kept = ", ".join(map(str, sorted(steps))) or "none"
        raise InputError(f"--model={model}: no such checkpoint; the run has {kept}")
    if not steps and names_in(run.export):
        yield str(run.export)
        return
    with tempfile.TemporaryDirectory(prefix="whiffletree-") as scratch:
        out, step = Path(scratch, "model"), int(place.name) if is_checkpoint else None
        log.info(
            "Step %d of %s is in %s", export_run(run, out, "float32", step=step), run.path, out
        )
        yield str(out)
