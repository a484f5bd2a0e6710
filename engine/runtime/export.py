"""Writes a trained model as a Hugging Face folder, with training's template and stop tokens."""

import contextlib
import dataclasses
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxtyping import Array, Float

from whiffletree.engine.config import ExportForm, StoredType, TrainConfig
from whiffletree.engine.model import lora, mxfp4
from whiffletree.engine.model.architecture import Adapter
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.model.hf_io import (
    UNTRAINED_FILE,
    abstract_decoder,
    keep_untrained,
    reading,
    save_weights,
    write_weights,
)
from whiffletree.engine.model.hub import EXPORT_VERSION, locate, read_architecture
from whiffletree.engine.model.params import base_table
from whiffletree.engine.parallel import multihost
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.runtime.policy import OpenPolicy, make_tokenizer_portable
from whiffletree.engine.trainer.checkpoints import Checkpoints
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.filesystem import (
    EXPORT_STAMP,
    Place,
    files_into,
    is_vacant,
    local_copy,
    names_in,
    place_of,
    whole_folder,
)
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.store.saved_models import chosen_step, saved_steps, step_only_in_export

log = logging.getLogger(__name__)

# The files that we write. Any other in a model's folder is the user's.
_PROCESSORS = re.compile(r"((video_)?pre)?processor_config\.json")
_DESCRIBING = re.compile(
    r"((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab)"
    r"\.json|chat_template\.jinja|tokenizer\.model|merges\.txt|" + _PROCESSORS.pattern
)
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@multihost.on_leader
def describe_model(
    policy: OpenPolicy, temperature: float, out: Place, exported: bool = False
) -> None:
    """Writes all of an export but its weights. If `exported`, it keeps the untrained ones too."""
    generation = {
        "do_sample": True,
        "temperature": temperature,
        "top_p": 1.0,
        "eos_token_id": sorted(policy.renderer.stop_ids),
        "pad_token_id": policy.renderer.tokenizer.pad_token_id,
    }

    def outdated(name: str) -> bool:
        return name == UNTRAINED_FILE or bool(_DESCRIBING.fullmatch(name))

    with files_into(out, outdated=outdated) as folder:
        policy.renderer.tokenizer.save_pretrained(folder)
        for name in "config.json", *filter(_PROCESSORS.fullmatch, names_in(policy.folder)):
            shutil.copyfile(policy.folder / name, folder / name)
        if exported:
            keep_untrained(policy.folder, folder)
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


@multihost.on_leader
def describe_adapter(adapter: Adapter, model: str, policy: OpenPolicy, run: RunFolder) -> None:
    """Adds the adapter's configuration, which says where its base is, to the run's `model/`."""
    if policy.keep_alive:  # made on the spot, and gone when the run ends
        with whole_folder(run.path / "base") as folder:
            shutil.copytree(policy.folder, folder, dirs_exist_ok=True)
        model = str(run.path / "base")
    elif Path(model).expanduser().is_dir():
        model = str(policy.folder.resolve())
    with local_copy(run.model) as described, files_into(run.model) as folder:
        shutil.copytree(described, folder, dirs_exist_ok=True)
        lora.write_config(adapter, model, folder)


def export_model(
    model: Decoder,
    description: Place,
    out: Place,
    dtype: StoredType,
    form: ExportForm = "merged",
    step: int | None = None,
    base_name: str = "",
) -> None:
    """Every process must call it. `base_name` is for an adapter whose base has moved."""
    with (
        local_copy(description) as described,
        _described(described, out, dtype, form, step) as folder,
    ):
        if form == "adapter":
            lora.save_adapter(model, folder, dtype, base_name or lora.read_config(described)[1])
        else:
            save_weights(model, folder, dtype, described)
    multihost.wait_for_all()


def export_final(model: Decoder, settings: TrainConfig, run: RunFolder) -> None:
    _set_aside_last_copy(run)
    dtype, form = settings.export_dtype, settings.export_as
    export_model(model, run.model, run.export, dtype, form, settings.steps, _base_of(run))


@multihost.opened_by_leader
@contextlib.contextmanager
def _described(
    description: Path, out: Place, dtype: StoredType, form: ExportForm, step: int | None
) -> Iterator[Path]:
    """A folder that lacks only its weights, and whose files go to `out` once it has them."""
    with files_into(out, outdated=_WEIGHTS.fullmatch) as folder:
        # Loaders tell an adapter from a whole model by which configuration is there.
        other = lora.CONFIG if form == "merged" else "config.json"
        for name in filter(_DESCRIBING.fullmatch, set(names_in(description)) - {other}):
            shutil.copyfile(description / name, folder / name)
        stamp = {"format_version": EXPORT_VERSION, "step": step}
        (folder / EXPORT_STAMP).write_text(json.dumps(stamp))
        if (generation := folder / "generation_config.json").exists():
            # This turns top-k off. SGLang refuses 0; transformers refuses -1 and defaults to 50.
            _amend(generation, top_k=read_architecture(description).vocab_size)
        if (tokenizer := folder / "tokenizer_config.json").exists():
            make_tokenizer_portable(tokenizer)
        if form == "merged":  # before 4.56, transformers reads only `torch_dtype`
            _amend(config := folder / "config.json", dtype=dtype, torch_dtype=dtype)
            mxfp4.drop_claim(config)
            if text := json.loads(config.read_bytes()).get("text_config"):
                _amend(config, text_config=text | {"dtype": dtype})
        yield folder


def _amend(path: Path, **fields: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields, indent=2))


@multihost.on_leader
def _set_aside_last_copy(run: RunFolder) -> None:
    """Before `export/` is written over, copies its finished model if no checkpoint holds that."""
    if (step := step_only_in_export(run)) is not None:
        aside = run.path / f"export-step-{step}"
        with local_copy(run.export) as last, files_into(aside) as folder:
            shutil.copytree(last, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        log.info("The model of step %d has no checkpoint, so it is kept in %s", step, aside)


@multihost.on_leader
def _base_of(run: RunFolder) -> str:
    """Finds the base model of a LoRA run, even if the run or the folder around it has moved."""
    if names_in(run.path / "base"):
        return str(run.path / "base")
    with local_copy(run.model) as described:
        recorded = lora.read_config(described)[1]
    given = Path(run.settings().get("model", "")).expanduser()
    has_moved = recorded and not Path(recorded).is_dir() and given.is_dir()
    return str(given.resolve()) if has_moved else recorded


def export_run(
    run: RunFolder,
    out: Place,
    dtype: StoredType,
    form: ExportForm = "merged",
    step: int | str = "latest",
    base_name: str = "",
) -> int:
    """Exports a checkpoint, holding one weight at a time, and returns its step."""
    run.settings("train")
    if out != run.export and not is_vacant(out):
        raise InputError(f"--out={out}: exists and is not an empty folder")
    number = chosen_step(run, str(step))
    with Checkpoints(run.checkpoints) as checkpoints, contextlib.ExitStack() as stack:
        described = stack.enter_context(local_copy(run.model))
        adapter, mesh = lora.read_config(described)[0], make_mesh("data=1")
        architecture = dataclasses.replace(read_architecture(described), adapter=adapter)
        if adapter is None and (form == "adapter" or base_name):
            flag = "--base_model" if base_name else "--export_as=adapter"
            raise InputError(f"{flag}: {run.path} was trained without LoRA")
        base_name = base_name or _base_of(run)
        if out == run.export:
            _set_aside_last_copy(run)
        if form == "adapter":
            model = checkpoints.weights(number, architecture, mesh)
            export_model(model, described, out, dtype, form, number, base_name)
            return number
        trained, frozen = abstract_decoder(architecture, mesh), base_table(architecture)
        if adapter:
            if Path(base_name).is_absolute() and not Path(base_name).is_dir():
                raise InputError(f"{base_name}: the base model is gone; name it with --base_model")
            load = stack.enter_context(reading(locate(base_name), architecture, mesh, "float32"))

        def weight(name: str) -> Float[Array, "*shape"]:
            if name in trained.weights:
                return checkpoints.weight(number, name, trained.weight(name))
            checkpoints.check_base(number, name, base := load(frozen[name]))
            return base

        with _described(described, out, dtype, form, number) as folder:
            write_weights(architecture, weight, folder, dtype, described)
    return number


@contextlib.contextmanager
def loadable(model: str) -> Iterator[str]:
    """A run, or one of its checkpoints, as a temporary export. Any other name stays as it is."""
    place = place_of(model)
    is_checkpoint = place.parent.name == "checkpoints" and place.name.isdecimal()
    run = RunFolder(place.parent.parent if is_checkpoint else place)
    if not model or "run.json" not in names_in(run.path):
        yield model
        return
    steps = saved_steps(run.checkpoints)
    if is_checkpoint and int(place.name) not in steps:
        kept = ", ".join(map(str, steps)) or "none"
        raise InputError(f"--model={model}: no such checkpoint; the run has {kept}")
    if not steps and names_in(run.export):
        yield str(run.export)
        return
    with tempfile.TemporaryDirectory(prefix="whiffletree-") as scratch:
        out, step = Path(scratch, "model"), int(place.name) if is_checkpoint else "latest"
        log.info(
            "Step %d of %s is in %s", export_run(run, out, "float32", step=step), run.path, out
        )
        yield str(out)
