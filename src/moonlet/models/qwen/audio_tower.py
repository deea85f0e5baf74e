"""Qwen3-Omni's audio encoder."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.convolution import Convolution
from moonlet.layers.encoder import EncoderBlock, EncoderConfig
from moonlet.weights.checkpoint import Config
from moonlet.weights.loader import Loader

_EPS = 1e-5
_SHRINK = 8  # three convolutions of stride 2


@dataclass(frozen=True)
class Framing:
    """In mel frames. Convolutions see one chunk at a time, and attention one window."""

    chunk: int
    window: int

    @classmethod
    def of(cls, config: Config) -> "Framing":
        chunk = 2 * config["n_window"]
        return cls(chunk, config["n_window_infer"] // chunk * chunk)

    def tokens(self, frames: int) -> int:
        whole, rest = divmod(frames, self.chunk)
        return whole * math.ceil(self.chunk / _SHRINK) + math.ceil(rest / _SHRINK)


class AudioTower:
    def __init__(self, config: Config, load: Loader) -> None:
        width, channels = config["d_model"], config["downsample_hidden_size"]
        self.framing = Framing.of(config)
        (first, bias), *later = (
            (load.tensor(f"conv2d{n}.weight", channels, inputs, 3, 3), load.tensor(f"conv2d{n}.bias", channels))
            for n, inputs in enumerate((1, channels, channels), 1)
        )
        # The first has one channel, too few for a product, so its nine taps are taken as channels.
        self.first = Convolution(load, first.reshape(channels, 9, 1, 1), bias)
        self.later = [Convolution(load, *tensors, stride=2) for tensors in later]
        self.embed = Linear.load(load, "conv_out", width, channels * math.ceil(config["num_mel_bins"] / _SHRINK))
        angles = torch.arange(self.framing.tokens(self.framing.chunk))[:, None] * 10000 ** -torch.linspace(
            0, 1, width // 2
        )
        self.positions = torch.cat((angles.sin(), angles.cos()), dim=1).to(
            load.ops.device
        )  # they restart in every chunk

        block = EncoderConfig(
            width=width,
            heads=config["encoder_attention_heads"],
            mlp_width=config["encoder_ffn_dim"],
            eps=_EPS,
            activation="gelu",
            norms=("self_attn_layer_norm", "final_layer_norm"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            mlp=("fc1", "fc2"),
        )
        self.blocks = [EncoderBlock(load.at(f"layers.{n}"), block) for n in range(config["encoder_layers"])]
        self.norm = Norm.layer(load, "ln_post", width, _EPS)
        self.up = Linear.load(load, "proj1", width, width, bias=True)
        self.down = Linear.load(load, "proj2", config["output_dim"], width, bias=True)

    def __call__(self, mel: Tensor, padded: bool = True) -> Tensor:
        """`[frames, bins]`, from the start of a window. A clip shorter than a chunk must not be `padded`:
        the convolutions have biases, so padding changes its last token.
        """
        framing, size = self.framing, self.framing.chunk if padded else len(mel)
        chunked = F.pad(mel, (0, 0, 0, -len(mel) % size)).unflatten(0, (-1, size)).transpose(1, 2)
        x = torch.cat([self._downsample(chunk) for chunk in chunked.split(1)])
        chunks, steps = x.shape[0], x.shape[2]
        x = self.embed(x.permute(0, 2, 3, 1).flatten(2).flatten(0, 1).contiguous())
        x = (x + self.positions[:steps].repeat(chunks, 1))[: framing.tokens(len(mel))]
        for block in self.blocks:
            block(x, window=framing.tokens(framing.window))
        return self.down(self.up(self.norm(x), "gelu"))

    def _downsample(self, chunks: Tensor) -> Tensor:
        """`[chunks, bins, frames]` to `[chunks, bins / 8, frames / 8, channels]`."""
        x = self.first(F.pad(chunks, (1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2).flatten(3), "gelu")
        for convolve in self.later:
            x = convolve(F.pad(x, (0, 0, 1, 1, 1, 1)), "gelu")
        return x
