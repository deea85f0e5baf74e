"""EAGLE-3 drafts in plain torch, on the attention of `transformers`, and their files."""

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama import modeling_llama as llama

from tests.support.miniatures import DECODER, VOCABULARY, _save, randomized, write_json

HIDDEN = DECODER["hidden_size"]
SIZES = DECODER | {"num_hidden_layers": 1, "rms_norm_eps": 1e-5}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 1.0}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0},
}


def target(folder):
    """Deep enough for the default taps, which are then 2, 3 and 4."""
    config = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 7}, tie_word_embeddings=False)
    return _save(transformers.LlamaForCausalLM(config), folder)


def tapped(model, tokens, taps=(2, 3, 4)):
    """`hidden_states[k]` is what enters layer k."""
    with torch.no_grad():
        states = model(input_ids=tokens, output_hidden_states=True).hidden_states
    return torch.cat([states[tap] for tap in taps], -1)


class Draft(nn.Module):
    def __init__(self, model, latent=False, vocabulary=None, layer="midlayer", **flags):
        """With a `vocabulary` of the target's tokens it has a head of its own, and otherwise the target's."""
        super().__init__()
        self.flags, self.layer_name, self.target = flags, layer, [model]
        self.saved = SIZES | flags | (LATENT if latent else {})
        self.saved["architectures"] = ["Eagle3DeepseekV2ForCausalLM" if latent else "LlamaForCausalLMEagle3"]
        kind = transformers.DeepseekV3Config if latent else transformers.LlamaConfig
        config = kind(**{key: value.copy() if key == "rope_scaling" else value for key, value in self.saved.items()})
        config._attn_implementation = "eager"
        attention = (deepseek.DeepseekV3Attention if latent else llama.LlamaAttention)(config, 0)
        for name in ("q_a_proj", "kv_a_proj_with_mqa") if latent else ("q_proj", "k_proj", "v_proj"):
            setattr(attention, name, nn.Linear(2 * HIDDEN, getattr(attention, name).out_features, bias=False))
        self.rotary = (deepseek.DeepseekV3RotaryEmbedding if latent else llama.LlamaRotaryEmbedding)(config)

        def norm(width=HIDDEN):
            return llama.LlamaRMSNorm(width, 1e-5)

        norms = {name: norm() for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        self.layer = nn.ModuleDict({"self_attn": attention, "mlp": deepseek.DeepseekV3MLP(config), **norms})
        self.norm, self.fc = norm(), nn.Linear(3 * HIDDEN, HIDDEN, bias=False)
        self.fc_norm = nn.ModuleList(norm() for _ in range(3)) if flags.get("fc_norm") else None
        self.input_norm = norm(3 * HIDDEN) if flags.get("norm_before_fc") else None
        self.tokens = torch.arange(VOCABULARY) if vocabulary is None else torch.tensor(vocabulary)
        self.lm_head = None if vocabulary is None else nn.Linear(HIDDEN, len(vocabulary), bias=False)
        randomized(self, 1)

    def fuse(self, taps):
        if self.fc_norm:
            taps = torch.cat([norm(part) for norm, part in zip(self.fc_norm, taps.chunk(3, -1), strict=True)], -1)
        return self.fc(self.input_norm(taps) if self.input_norm else taps)

    def forward(self, states, tokens):
        """Each state stands beside the token after it. Gives the logits, and the states that are fed back."""
        layer, [model], length = self.layer, self.target, tokens.shape[1]
        normed = layer.hidden_norm(states)
        x = torch.cat((layer.input_layernorm(model.model.embed_tokens(tokens)), normed), -1)
        angles, mask = self.rotary(x, torch.arange(length)[None]), torch.full((length, length), -torch.inf).triu(1)
        attended = layer.self_attn(hidden_states=x, position_embeddings=angles, attention_mask=mask[None, None])[0]
        y = (normed if self.flags.get("norm_before_residual") else states) + attended
        y = y + layer.mlp(layer.post_attention_layernorm(y))
        return (self.lm_head or model.lm_head)(self.norm(y)), self.norm(y) if self.flags.get("norm_output") else y

    @torch.no_grad()
    def chain(self, tokens, count, taps=(2, 3, 4)):
        """The logits of each of `count` guesses after `tokens`, and the guesses."""
        tokens = torch.tensor([tokens])
        states, following, rows = self.fuse(tapped(self.target[0], tokens[:, :-1], taps)), tokens[:, 1:], []
        for _ in range(count):
            logits, outputs = self(states, following)
            rows.append(logits[0, -1])
            states = torch.cat((states, outputs[:, -1:]), 1)
            following = torch.cat((following, self.tokens[logits[:, -1:].argmax(-1)]), 1)
        return rows, following[0, following.shape[1] - count :].tolist()

    def save(self, folder, **changes):
        """Gives the --speculative-config for it."""
        folder.mkdir(exist_ok=True)
        tensors = {name.replace("layer.", f"{self.layer_name}.", 1): t for name, t in self.state_dict().items()}
        if self.lm_head:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.tokens)
        save_file(tensors, folder / "model.safetensors")
        write_json(folder / "config.json", self.saved | {"draft_vocab_size": len(self.tokens)} | changes)
        return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}
