"""Qwen3-Omni's vocoder. Every layer keeps what it needs of earlier frames, so streamed chunks join exactly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.convolution import CausalConvolution, DepthwiseConvolution, Layer, Snake, Tails, Upsampling, chain
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.rotary import Rotary
from moonlet.models.qwen.speech_config import Code2WavConfig
from moonlet.models.speech import VocoderState
from moonlet.weights.loader import Loader, Part

States = Sequence[VocoderState]


class WindowedBlock:
    """A decoder block with sliding-window attention over frames, and a learned gain on each branch."""

    def __init__(self, load: Loader, config: Code2WavConfig) -> None:
        hidden = config.hidden_size
        heads = config.heads
        self.ops = load.ops
        self.heads = heads
        self.window = config.sliding_window
        self.qkv = Linear.fuse(
            load,
            Part("self_attn.q_proj", (heads.queries * heads.width, hidden)),
            Part("self_attn.k_proj", (heads.cached * heads.width, hidden)),
            Part("self_attn.v_proj", (heads.cached * heads.width, hidden)),
        )
        self.output = Linear.load(load, "self_attn.o_proj", hidden, heads.queries * heads.width)
        self.mlp = GatedMLP(load.at("mlp"), hidden, config.dense_width)
        self.attention_norm = Norm.rms(load, "input_layernorm", hidden, config.rms_norm_eps)
        self.mlp_norm = Norm.rms(load, "post_attention_layernorm", hidden, config.rms_norm_eps)
        self.attention_gain = load.tensor("self_attn_layer_scale.scale", hidden)
        self.mlp_gain = load.tensor("mlp_layer_scale.scale", hidden)

    def __call__(self, x: Tensor, cos_sin: Tensor, states: States) -> Tensor:
        """`x` is `[streams * frames, hidden]`."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (-1, self.heads.width))
        self.ops.rope(qkv[:, : -self.heads.cached], cos_sin, adjacent=False)  # the queries and the keys
        streams = zip(qkv.chunk(len(states)), states, strict=True)
        attended = torch.cat([self._attend(rows, state) for rows, state in streams])
        x = x + self.attention_gain * self.output(attended.flatten(1))
        branch = torch.zeros_like(x)
        self.mlp(self.mlp_norm(x), branch)
        return x + self.mlp_gain * branch

    def _attend(self, qkv: Tensor, state: VocoderState) -> Tensor:
        """`qkv` is one stream's `[frames, heads, width]`. Its state keeps the last window of keys and values."""
        q = qkv[:, : self.heads.queries]
        new_kv = qkv[:, self.heads.queries :]
        kv = torch.cat((state.tails.get(self, new_kv[:0]), new_kv))
        state.tails[self] = kv[-self.window :]
        ends = torch.arange(len(kv) - len(q), len(kv), dtype=torch.int32, device=q.device) + 1
        starts = (ends - self.window).clamp(min=0)
        k, v = kv.chunk(2, dim=1)
        return self.ops.attention(q, k, v, starts, ends, self.heads.width**-0.5)


class ConvNext:
    def __init__(self, load: Loader, width: int) -> None:
        self.mix = DepthwiseConvolution(load.at("dwconv.conv"), width, 7)
        self.norm = Norm.layer(load, "norm", width, 1e-6)
        self.up = Linear.load(load, "pwconv1", 4 * width, width, bias=True)
        self.down = Linear.load(load, "pwconv2", width, 4 * width, bias=True)
        self.gain = load.tensor("gamma", width)

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        rows = self.mix(x, tails).flatten(0, 1).contiguous()
        branch = self.gain * self.down(self.up(self.norm(rows), "gelu"))
        return x + branch.view(x.shape)


class ResidualUnit:
    def __init__(self, load: Loader, width: int, dilation: int) -> None:
        self.layers: list[Layer] = [
            Snake(load.at("act1"), width),
            CausalConvolution(load.at("conv1.conv"), width, width, 7, dilation=dilation),
            Snake(load.at("act2"), width),
            CausalConvolution(load.at("conv2.conv"), width, width, 1),
        ]

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        return chain(self.layers, x, tails).add_(x)


class Code2Wav:
    def __init__(self, config: Code2WavConfig, load: Loader) -> None:
        hidden = config.hidden_size
        # All codebooks share one table, each at its own offset.
        self.table = load.table("code_embedding.weight", config.num_quantizers * config.codebook_size, hidden)
        self.offsets = torch.arange(config.num_quantizers, device=load.ops.device) * config.codebook_size
        self.cos_sin = Rotary.from_config(config.rope, config.heads.width).on(load.ops)
        body = load.at("pre_transformer")
        self.blocks = [WindowedBlock(body.at(f"layers.{n}"), config) for n in range(config.num_hidden_layers)]
        self.norm = Norm.rms(body, "norm", hidden, config.rms_norm_eps)
        self.layers = _upsampling_layers(config, load) + _decoder_layers(config, load)

    def __call__(self, codes: Tensor, states: States) -> Tensor:
        """Maps `[streams, frames, codebooks]` to `[streams, samples]`."""
        streams, frames = codes.shape[:2]
        codes = codes.to(self.offsets.device)
        x = self.table[codes + self.offsets].float().mean(2).flatten(0, 1)
        positions = torch.tensor([state.frames for state in states])[:, None] + torch.arange(frames)
        cos_sin = self.cos_sin(positions.view(-1, 1).float().to(x.device))
        for block in self.blocks:
            x = block(x, cos_sin, states)
        for state in states:
            state.frames += frames
        x = self.norm(x).float().unflatten(0, (streams, frames))
        samples = chain(self.layers, x, [state.tails for state in states])
        return samples[..., 0].clamp(-1, 1)


def _upsampling_layers(config: Code2WavConfig, load: Loader) -> list[Layer]:
    width = config.hidden_size
    layers: list[Layer] = []
    for n, ratio in enumerate(config.upsampling_ratios):
        layers.append(Upsampling(load.at(f"upsample.{n}.0.conv"), width, width, ratio, ratio))
        layers.append(ConvNext(load.at(f"upsample.{n}.1"), width))
    return layers


def _decoder_layers(config: Code2WavConfig, load: Loader) -> list[Layer]:
    """Each block raises the sample rate and halves the width."""
    width = config.decoder_dim
    layers: list[Layer] = [CausalConvolution(load.at("decoder.0.conv"), config.hidden_size, width, 7)]
    for n, rate in enumerate(config.upsample_rates, start=1):
        block = load.at(f"decoder.{n}.block")
        layers.append(Snake(block.at("0"), width))
        layers.append(Upsampling(block.at("1.conv"), width, width // 2, 2 * rate, rate))
        width //= 2
        for index, dilation in enumerate((1, 3, 9), start=2):
            layers.append(ResidualUnit(block.at(str(index)), width, dilation))
    last_block = len(config.upsample_rates)
    layers.append(Snake(load.at(f"decoder.{last_block + 1}"), width))
    layers.append(CausalConvolution(load.at(f"decoder.{last_block + 2}.conv"), width, 1, 7))
    return layers
