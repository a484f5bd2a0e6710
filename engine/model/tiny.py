"""`--model=tiny`: a random Llama and its tokenizer, made on the spot with no download."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from whiffletree.engine.model.hf_io import random_decoder, save_weights
from whiffletree.engine.model.hub import read_architecture
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.harness_space.space import STANDARD
from whiffletree.proxy.rendering.renderer import CHATML
from whiffletree.rollout.tasks.toy import colours

_END = "<|im_end|>"
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 0,
}


def make_tiny_model(folder: Path, **changes: object) -> None:
    """`changes` replace fields of its `config.json`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[_END, "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(_CONFIG | changes))
    save_weights(random_decoder(read_architecture(folder), make_mesh("data=1"), seed=0), folder)


def _corpus() -> Iterable[str]:
    """The words of the harnesses and the toy tasks, so that their prompts stay short."""
    yield CHATML
    yield "Done. Plan: run mkdir (no output) pod worker namespace result exit pid ms node"
    for levels in STANDARD.components.values():
        for part in levels:
            yield part.instructions
            yield from (f"{offer.tool.name}: {offer.tool.description}" for offer in part.offers)
    yield from (task.prompt for task in colours().train)
