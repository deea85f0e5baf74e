"""Tiny random checkpoints, written by `transformers`, with a vocabulary and template of our own."""

import json
import shutil
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

TEMPLATE = """\
{% if tools %}<|turn|>tools
{{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}<|turn|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}\
{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>\
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""

TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
SPECIAL = ["<|end|>", "<|turn|>", "<|tool_call|>", "<image>", "<fake_token_around_image>", "<global-img>", *TILE_TOKENS]
VOCABULARY = 420  # past the last token, as real vocabularies are

DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def trained_tokenizer(size, special=()):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([topics["assignment"]], trainer)
    return tokenizer


def randomized(model, seed=0):
    """Weights large enough that every part of the model moves the logits, and exact in bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim == 1:
                values = noise * 0.2 + (0 if name.endswith(("bias", "alpha", "beta")) else 1)
            elif "embed_tokens" in name or "pos" in name.rsplit(".", 2)[-2]:
                values = noise * 0.3
            else:
                values = (
                    noise * (tensor.shape[-1] if tensor.ndim == 3 and "conv" not in name else tensor[0].numel()) ** -0.5
                )
            tensor.copy_(values.bfloat16())
    return model.eval()


def write_json(path, value):
    path.write_text(json.dumps(value))


def edited(source, folder, name="config.json", **changes):
    """A copy of a checkpoint with some keys of one file changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    write_json(folder / name, json.loads((folder / name).read_text()) | changes)
    return folder


def _save(model, folder, **options):
    randomized(model).bfloat16().save_pretrained(folder, **options)
    trained_tokenizer(400, SPECIAL).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", config)
    return folder


def llama(folder):
    config = transformers.LlamaConfig(**DECODER, attention_bias=True, tie_word_embeddings=False)
    return _save(transformers.LlamaForCausalLM(config), folder, max_shard_size="200KB")


def granite(folder):
    config = transformers.GraniteMoeConfig(
        **DECODER,
        num_local_experts=6,
        num_experts_per_tok=3,
        embedding_multiplier=3.0,
        residual_multiplier=0.7,
        attention_multiplier=0.15,
        logits_scaling=2.0,
        tie_word_embeddings=True,
    )
    return _save(transformers.GraniteMoeForCausalLM(config), folder)


def smolvlm(folder):
    vision = {
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 4,
    }
    config = transformers.SmolVLMConfig(
        text_config=DECODER | {"model_type": "llama"},
        vision_config=vision,
        scale_factor=2,
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    images = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "resample": 1}
    write_json(
        folder / "preprocessor_config.json", images | {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
    )
    return _save(transformers.SmolVLMForConditionalGeneration(config), folder)
