"""A residual of several streams. A branch reads a gated mean of them, and adds its result to each with a weight."""

from dataclasses import dataclass

from torch import Tensor

from moonlet.kernels.interface import Ops
from moonlet.layers.basic import Linear
from moonlet.layers.residual import Branch, FinalNorm, ResidualConnection, sum_branch
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role


@dataclass(frozen=True)
class StreamNorm:
    """An RMS norm of each stream by itself."""

    ops: Ops
    gain: Tensor  # [streams, hidden]
    eps: float

    def __call__(self, rows: Tensor) -> Tensor:
        """Turns `[rows, streams * hidden]` into `[rows, streams, hidden]`."""
        return self.ops.stream_norm(rows.unflatten(1, self.gain.shape), self.gain, self.eps)


@dataclass(frozen=True, kw_only=True)
class HyperConnections:
    """It is a `Residual`, whose rows have their streams side by side. Every rank has all its weights."""

    count: int
    hidden: int
    low_rank: int
    eps: float

    needs_whole_branches = True
    final_names = ("hyper_connection_mixer.",)

    @property
    def row_width(self) -> int:
        return self.count * self.hidden

    def connections(self, load: Loader, layer: int) -> tuple[ResidualConnection, ResidualConnection]:
        around_mixer = HyperConnection(load.at("attn_hyper_connection"), self)
        return around_mixer, HyperConnection(load.at("mlp_hyper_connection"), self)

    def final_norm(self, body: Loader) -> FinalNorm:
        return StreamMixer(body.at("hyper_connection_mixer"), self)

    def norm(self, load: Loader, module: str, scale: float = 1.0) -> StreamNorm:
        """The gain is stored as its distance from one."""
        gain = (load.tensor(f"{module}.weight", self.row_width) + 1) * scale
        return StreamNorm(load.ops, gain.view(self.count, self.hidden), self.eps)

    def spread(self, rows: Tensor) -> None:
        """Copies each row's first stream to its others."""
        streams = rows.unflatten(1, (self.count, self.hidden))
        streams[:, 1:] = streams[:, :1]


class StreamMixer:
    """Makes one vector of a row's streams."""

    def __init__(self, load: Loader, streams: HyperConnections) -> None:
        self.ops = load.ops
        # All that reads the normalized streams divides by their number, so the norm does that once.
        self.norm = streams.norm(load, "hc_norm", scale=1 / streams.count)
        # All that a branch sees passes these gates, and published quantized copies leave them 8 bits or more.
        gate_load = load.with_role(Role.SENSITIVE)
        self._down = Linear.load(gate_load, "input_mix_weight_down", streams.low_rank, streams.row_width)
        self._up = Linear.load(gate_load, "input_mix_weight_up", streams.row_width, streams.low_rank)

    def __call__(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        assert out is None, "Only a decoder that pools asks for that."
        return self.mix(self.norm(rows))

    def mix(self, normalized: Tensor) -> Tensor:
        logits = self._up(self._down(normalized.flatten(1), "silu"))
        return self.ops.mix_streams(normalized, logits.unflatten(1, normalized.shape[1:]))


class HyperConnection:
    def __init__(self, load: Loader, streams: HyperConnections) -> None:
        self.ops = load.ops
        self.peers = load.rank.peers
        self._mixer = StreamMixer(load, streams)
        inject_load = load.with_role(Role.UNQUANTIZED)
        self._inject = Linear.load(inject_load, "block_inject_weight", streams.count, streams.row_width)

    def __call__(self, branch: Branch, rows: Tensor, sums: Tensor | None) -> None:
        assert sums is not None
        normalized = self._mixer.norm(rows)
        logits = self._inject(normalized.flatten(1))
        branch(self._mixer.mix(normalized), sums)
        sum_branch(self.ops, self.peers, sums)
        self.ops.add_to_streams(rows.unflatten(1, normalized.shape[1:]), sums, logits)
