"""Qwen3-Omni's vocoder. Every layer keeps what it needs of earlier frames, so pieces join exactly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.convolution import CausalConvolution, DepthwiseConvolution, Layer, Snake, Tails, Upsampling, chain
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import heads_of
from moonlet.models.speech import VocoderState
from moonlet.weights.checkpoint import Config
from moonlet.weights.loader import Loader, Part

States = Sequence[VocoderState]


class WindowedBlock:
    """A decoder block whose frames see a fixed number of those before them, with a gain on each branch."""

    def __init__(self, load: Loader, config: Config) -> None:
        self.ops, self.heads, self.window = load.ops, heads_of(config), config["sliding_window"]
        hidden, eps, heads = config["hidden_size"], config["rms_norm_eps"], self.heads
        self.counts = [heads.queries, heads.cached, heads.cached]
        parts = (
            Part(f"self_attn.{name}_proj", (count * heads.width, hidden))
            for name, count in zip("qkv", self.counts, strict=True)
        )
        self.qkv = Linear.fuse(load, *parts)
        self.output = Linear.load(load, "self_attn.o_proj", hidden, heads.queries * heads.width)
        self.mlp = GatedMLP(load.at("mlp"), hidden, config["intermediate_size"])
        self.norms = [Norm.rms(load, f"{name}_layernorm", hidden, eps) for name in ("input", "post_attention")]
        self.gains = [load.tensor(f"{name}_layer_scale.scale", hidden) for name in ("self_attn", "mlp")]

    def __call__(self, x: Tensor, cos_sin: Tensor, states: States) -> Tensor:
        """`x` is `[streams * frames, hidden]`."""
        qkv = self.qkv(self.norms[0](x)).unflatten(1, (-1, self.heads.width))
        self.ops.rope(qkv[:, : -self.heads.cached], cos_sin, adjacent=False)
        attended = torch.cat([self._attend(*pair) for pair in zip(qkv.chunk(len(states)), states, strict=True)])
        x = x + self.gains[0] * self.output(attended.flatten(1))
        branch = torch.zeros_like(x)
        self.mlp(self.norms[1](x), branch)
        return x + self.gains[1] * branch

    def _attend(self, qkv: Tensor, state: VocoderState) -> Tensor:
        q, new = qkv[:, : self.heads.queries], qkv[:, self.heads.queries :]
        kv = torch.cat((state.tails.get(self, new[:0]), new))
        state.tails[self] = kv[-self.window :]
        ends = torch.arange(len(kv) - len(q), len(kv), dtype=torch.int32, device=q.device) + 1
        k, v = kv.chunk(2, dim=1)
        return self.ops.attention(q, k, v, (ends - self.window).clamp(min=0), ends, self.heads.width**-0.5)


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
    def __init__(self, config: Config, load: Loader) -> None:
        hidden, codes, size = config["hidden_size"], config["num_quantizers"], config["codebook_size"]
        self.table = load.table("code_embedding.weight", codes * size, hidden)
        self.offsets = torch.arange(codes, device=load.ops.device) * size
        self.cos_sin = Rotary.from_config(config, heads_of(config).width).on(load.ops)
        body = load.at("pre_transformer")
        self.blocks = [WindowedBlock(body.at(f"layers.{n}"), config) for n in range(config["num_hidden_layers"])]
        self.norm = Norm.rms(body, "norm", hidden, config["rms_norm_eps"])

        self.layers: list[Layer] = []
        for n, ratio in enumerate(config["upsampling_ratios"]):
            self.layers.append(Upsampling(load.at(f"upsample.{n}.0.conv"), hidden, hidden, ratio, ratio))
            self.layers.append(ConvNext(load.at(f"upsample.{n}.1"), hidden))
        width, rates = config["decoder_dim"], config["upsample_rates"]
        self.layers.append(CausalConvolution(load.at("decoder.0.conv"), hidden, width, 7))
        for n, rate in enumerate(rates, 1):
            block = load.at(f"decoder.{n}.block")
            self.layers += [
                Snake(block.at("0"), width),
                Upsampling(block.at("1.conv"), width, width // 2, 2 * rate, rate),
            ]
            width //= 2
            self.layers += [ResidualUnit(block.at(str(m)), width, dilation) for m, dilation in enumerate((1, 3, 9), 2)]
        self.layers.append(Snake(load.at(f"decoder.{len(rates) + 1}"), width))
        self.layers.append(CausalConvolution(load.at(f"decoder.{len(rates) + 2}.conv"), width, 1, 7))

    def __call__(self, codes: Tensor, states: States) -> Tensor:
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
        return chain(self.layers, x, [state.tails for state in states])[..., 0].clamp(-1, 1)
