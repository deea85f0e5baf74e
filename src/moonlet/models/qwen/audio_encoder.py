"""Qwen3-Omni's audio encoder."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.convolution import Convolution
from moonlet.layers.encoder import EncoderBlock, EncoderConfig
from moonlet.models.qwen.config import QwenAudioConfig
from moonlet.weights.loader import Loader

_EPS = 1e-5
_DOWNSAMPLING = 8  # three convolutions of stride 2


@dataclass(frozen=True)
class Framing:
    """Lengths in mel frames. The convolutions see one chunk at a time, and attention sees one window."""

    chunk: int
    window: int

    @classmethod
    def of(cls, config: QwenAudioConfig) -> "Framing":
        chunk = 2 * config.n_window
        return cls(chunk, window=config.n_window_infer // chunk * chunk)

    def tokens(self, frames: int) -> int:
        whole_chunks, rest = divmod(frames, self.chunk)
        return whole_chunks * math.ceil(self.chunk / _DOWNSAMPLING) + math.ceil(rest / _DOWNSAMPLING)


class QwenAudioEncoder:
    def __init__(self, config: QwenAudioConfig, load: Loader) -> None:
        width = config.d_model
        channels = config.downsample_hidden_size
        self.framing = Framing.of(config)
        self.blank = torch.zeros(self.framing.chunk, config.num_mel_bins)

        # The first convolution has one input channel, too few for a matrix product. Its 3x3 taps serve as channels.
        kernel = load.tensor("conv2d1.weight", channels, 1, 3, 3).reshape(channels, 9, 1, 1)
        self.first_convolution = Convolution(load, kernel, load.tensor("conv2d1.bias", channels))
        self.later_convolutions = []
        for name in "conv2d2", "conv2d3":
            kernel = load.tensor(f"{name}.weight", channels, channels, 3, 3)
            self.later_convolutions.append(Convolution(load, kernel, load.tensor(f"{name}.bias", channels), stride=2))
        self.embed = Linear.load(load, "conv_out", width, channels * math.ceil(config.num_mel_bins / _DOWNSAMPLING))

        # The sinusoidal positions restart in every chunk.
        steps = torch.arange(self.framing.tokens(self.framing.chunk))
        angles = steps[:, None] * 10000 ** -torch.linspace(0, 1, width // 2)
        self.positions = torch.cat((angles.sin(), angles.cos()), dim=1).to(load.ops.device)

        block = EncoderConfig(
            width=width,
            heads=config.encoder_attention_heads,
            mlp_width=config.encoder_ffn_dim,
            eps=_EPS,
            activation="gelu",
            norms=("self_attn_layer_norm", "final_layer_norm"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            mlp=("fc1", "fc2"),
        )
        self.blocks = [EncoderBlock(load.at(f"layers.{n}"), block) for n in range(config.encoder_layers)]
        self.norm = Norm.layer(load, "ln_post", width, _EPS)
        self.up = Linear.load(load, "proj1", width, width, bias=True)
        self.down = Linear.load(load, "proj2", config.output_dim, width, bias=True)

    def __call__(self, mel: Tensor, padded: bool = True) -> Tensor:
        """Takes `[frames, bins]`, from the start of a window.

        A clip that is shorter than a chunk must not be `padded`: the convolutions have biases, so padding would
        change its last token.
        """
        chunk_frames = self.framing.chunk if padded else len(mel)
        chunks = F.pad(mel, (0, 0, 0, -len(mel) % chunk_frames)).unflatten(0, (-1, chunk_frames)).transpose(1, 2)
        x = torch.cat([self._downsample(chunk) for chunk in chunks.split(1)])
        steps = x.shape[2]
        x = self.embed(x.permute(0, 2, 3, 1).flatten(2).flatten(0, 1).contiguous())
        x = x + self.positions[:steps].repeat(len(chunks), 1)
        x = x[: self.framing.tokens(len(mel))]
        for block in self.blocks:
            block(x, window=self.framing.tokens(self.framing.window))
        return self.down(self.up(self.norm(x), "gelu"))

    def _downsample(self, chunks: Tensor) -> Tensor:
        """Maps `[chunks, bins, frames]` to `[chunks, bins / 8, frames / 8, channels]`."""
        taps = F.pad(chunks, (1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2).flatten(3)
        x = self.first_convolution(taps, "gelu")
        for convolution in self.later_convolutions:
            x = convolution(F.pad(x, (0, 0, 1, 1, 1, 1)), "gelu")
        return x
