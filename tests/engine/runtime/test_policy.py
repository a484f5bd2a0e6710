import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from support import SMOLLM

from whiffletree.engine.config import PolicyConfig
from whiffletree.engine.model.hub import locate
from whiffletree.engine.runtime.export import describe_model, export_model
from whiffletree.engine.runtime.policy import as_begun, open_policy
from whiffletree.proxy.chat import Message
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.rollout.store.run_folder import RunFolder

OLD_LOAD = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer.apply_chat_template(json.loads(sys.argv[2]), add_generation_prompt=True)
print(json.dumps([transformers.__version__[:4], ids, list(tokenizer("a"))]))
"""


def opened(folder):
    return open_policy(PolicyConfig(model=str(folder), mesh="data=1"), SamplingConfig())


def test_a_model_that_reasons_gets_half_the_context_for_a_reply_unless_a_limit_is_given():
    assert SamplingConfig().suited(reasons=False).max_reply_tokens == 1024
    assert SamplingConfig().suited(reasons=True).max_reply_tokens == 4096
    assert SamplingConfig(max_context=32768).suited(reasons=True).max_reply_tokens == 16384
    assert SamplingConfig(max_reply_tokens=1024).suited(reasons=True).max_reply_tokens == 1024


def test_a_run_keeps_the_template_and_the_reply_limit_that_it_began_with(tiny_folder, tmp_path):
    run, llama = RunFolder(tmp_path), PolicyConfig(model="llama")
    assert as_begun(run, llama, SamplingConfig()) == (llama, SamplingConfig())
    with run.claimed(
        "train", {"model": "llama", "max_context": 8192, "max_reply_tokens": 1024}, ()
    ):
        describe_model(opened(tiny_folder), 1.0, run.model)
    settings, sampling = as_begun(run, llama, SamplingConfig())
    assert (settings.chat_template, sampling.max_reply_tokens) == ("chatml", 1024)
    assert as_begun(run, PolicyConfig(model="other"), SamplingConfig()) == (
        PolicyConfig(model="other"),
        SamplingConfig(),
    )


def test_a_tensor_that_is_not_used_is_named(tiny_folder, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "whiffletree.engine.model.hf_io.log.warning", lambda *a: warnings.append(a[-1])
    )
    opened(tiny_folder).load(np.float32)
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    extra = dict.fromkeys(["lm_head.weight", "model.layers.1.mlp.up_proj.bias"], np.ones(2))
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | extra, path)
    opened(path.parent).load(np.float32)
    assert warnings == [", ".join(extra)]


def test_an_export_has_the_untrained_tensors_of_a_model_that_is_gone(tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    extra = {"mtp.fc.weight": np.full((2, 3), 1 / 3, "f"), "visual.bound": np.array(7, "bfloat16")}
    own = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(own | extra | {"lm_head.weight": np.ones(2)}, path)
    (path.parent / "preprocessor_config.json").write_text("{}")
    policy, out = opened(path.parent), tmp_path / "out"
    model = policy.load(np.float32)
    describe_model(policy, 1.0, tmp_path / "described", exported=True)
    shutil.rmtree(path.parent)
    export_model(model, tmp_path / "described", out, "bfloat16")
    with safetensors.safe_open(out / "model.safetensors", "numpy") as file:
        assert set(file.keys()) == {*own, *extra}
        for name, tensor in extra.items():
            np.testing.assert_array_equal(file.get_tensor(name), tensor, strict=True)
    assert (out / "preprocessor_config.json").exists()


@pytest.mark.slow
def test_an_exports_tokenizer_gives_the_same_ids_in_transformers_4(tiny_folder, tmp_path):
    old = tmp_path / "old"
    pins = "transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.0"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", old]
    if (done := subprocess.run([*pip, *pins], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot install {pins}: {done.stderr[-300:]}")
    with_smollms = shutil.copytree(tiny_folder, tmp_path / "smollm")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(locate(SMOLLM) / name, with_smollms / name)
    chat = [{"role": "user", "content": "Is 1234 é?"}]
    for base in tiny_folder, with_smollms:
        policy, out = opened(base), tmp_path / f"export of {base.name}"
        describe_model(policy, 1.0, described := tmp_path / f"model of {base.name}")
        export_model(policy.load(np.float32), described, out, "float32")
        command = [sys.executable, "-c", OLD_LOAD, out, json.dumps(chat)]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(old)})
        ids = policy.renderer.prompt(messages := [Message(**chat[0])])
        assert json.loads(printed) == ["4.57", ids, ["input_ids", "attention_mask"]]
        assert Renderer.load(out).prompt(messages) == ids
