"""The ops that every backend provides. Models call these and never branch on format or device.

An argument described as rows is `[tokens, width]` or `[tokens, heads, width]`, and may be any view whose
last dimension is contiguous. Rows are float32 or of the backend's `dtype`: a norm gives the latter, and a
linear layer keeps the type that it is given. A residual stream thus stays float32 while its branches are narrow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.codec import Codec
from moonlet.kernels.feedback import RoundingGroup, round_group
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.low_rank import LowRankTable, low_rank
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.kernels.platform import Platform
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.situ import Situ
from moonlet.kernels.state_batch import StateBatch

PAGE_SIZE = 16  # tokens in a page of the cache
RUN_LENGTH = 64  # consecutive outputs that `refine` takes together
NOT_FINITE = -1  # sampled in place of a token, from a row whose best score is NaN or infinite

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
GateActivation = Literal["silu", "sigmoid"]


CPU = torch.device("cpu")


class Precision(NamedTuple):
    activations: torch.dtype
    cache: torch.dtype


EXACT = Precision(torch.float32, torch.float32)  # no lossy shortcut
CPU_DEFAULT = Precision(torch.float32, torch.float16)


class Heads(NamedTuple):
    """A step's `[tokens, heads, width]` on their way into the cache. A latent cache takes no values."""

    k: Tensor
    v: Tensor | None = None
    q: Tensor | None = None
    k_gain: Tensor | None = None  # of an RMS norm over as much of each head's start as it covers
    q_gain: Tensor | None = None
    eps: float = 0.0
    rotates_start: bool = False  # where the rotation covers only a part of each head: its start, and not its end


class ClampedSwiglu(NamedTuple):
    """gpt-oss's experts. The biases are float32, and have a row for each expert of the stacks.

    With gate at most `limit`, and up between -`limit` and `limit`, a neuron is (up + 1) * gate * sigmoid(alpha * gate).
    """

    gate_up_bias: Tensor  # [experts, 2 * width]: the gate's, and then the up projection's
    down_bias: Tensor  # [experts, hidden]
    alpha: float
    limit: float


SwigluVariant = ClampedSwiglu | Situ


@dataclass(frozen=True)
class Paging:
    """Where a step's tokens lie in the cache. The tokens of a sequence are consecutive. All int32."""

    slots: Tensor  # [tokens]: page * PAGE_SIZE + place in the page
    lengths: Tensor  # [tokens]: how many keys each token sees, itself included
    query_starts: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences, at least as many pages as the longest has]
    decoding: int = 0  # this many sequences at the start are known to have one token each
    # For the step that is about to run or replay, it returns bounds on the sequences in use and on the longest length.
    bounds: Callable[[], tuple[int, int]] | None = None
    # [tokens]: where each token's keys end, if some see later tokens of their step. A window still ends at `lengths`.
    ends: Tensor | None = None

    def of(self, sequences: slice, tokens: slice) -> "Paging":
        """The paging of some consecutive sequences, whose tokens these are."""
        if sequences == slice(None):
            return self
        starts = self.query_starts[sequences.start : sequences.stop + 1] - tokens.start
        decoding = max(0, min(self.decoding, sequences.stop) - sequences.start)
        page_table = self.page_table[sequences]
        ends = None if self.ends is None else self.ends[tokens]
        return Paging(self.slots[tokens], self.lengths[tokens], starts, page_table, decoding, self.bounds, ends)


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a choice of experts."""

    top_k: int
    sigmoid: bool = False  # else softmax
    normalize: bool = True  # the chosen scores are made to sum to 1
    scale: float = 1.0
    groups: int = 1  # consecutive experts form groups, ranked by the sum of their two best
    top_groups: int = 1


class KernelReport(NamedTuple):
    """What a backend's checks at the model's own shapes found, as `moonlet doctor` prints it."""

    lines: Sequence[str] = ()
    has_faults: bool = False
    ops_on_floor: Sequence[str] = ()  # torch runs these in the place of Triton, for some cases or sizes at least.


class Packer(Protocol):
    """A backend's layout of weights as plain bytes, which may then lie anywhere, as in a file."""

    @property
    def version(self) -> str:
        """It changes when the layout does."""

    def nbytes(self, spec: MatrixSpec) -> int:
        """Returns the size of one matrix, which is a multiple of 64."""

    def write(self, matrix: Matrix, gated: bool, out: Tensor) -> None:
        """Into that many bytes of zeros."""

    def read(self, spec: MatrixSpec, data: Tensor) -> Matrix:
        """What was written into these bytes, which may be on any device."""

    def weight(self, spec: MatrixSpec, data: Tensor, places: Tensor | None = None) -> Any:
        """The stack whose matrices are the rows of `data`, which need not be adjacent.

        For `experts`, int32 `places` may give the row of each, or -1 to skip it. They may change between calls.
        """


class Paged(Protocol):
    @property
    def page_views(self) -> list[Tensor]:
        """All that a cache holds, each as `[pages, ..., elements]`. The last is contiguous, and whole 8-byte words."""


Weight = TypeVar("Weight")
Cache = TypeVar("Cache", bound=Paged)


class Backend(ABC, Generic[Weight, Cache]):
    """A backend owns the layout of its weights and its cache; callers only hand them back."""

    name: str
    invariant = False  # layers must not pick a form of their arithmetic by the size of the batch
    compiles = False  # an op may stall the first time that it meets a shape or a format, unless a warm-up has met it
    packer: Packer | None = None
    scratch_bytes = 2**26  # what a layer that works in pieces may take for one

    def __init__(self, precision: Precision, device: torch.device = CPU) -> None:
        self.precision = precision
        self.device = device
        self.platform = Platform.of(device)
        self.dtype, self.cache_dtype = precision

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Room for an intermediate result. Unlike `torch.empty`, this may be used in a captured step."""
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    @abstractmethod
    def quantize(self, weights: Tensor, format: WeightFormat) -> Matrix:
        """Round `[outputs, inputs]` floats to `INT8`, `INT5` or `INT4`, or to that `for_rounded_activations`."""

    def round_group(self, group: RoundingGroup, bits: int, peak_levels: Tensor) -> tuple[Tensor, Tensor]:
        """Round 32 inputs with error feedback, for calibration. `feedback.round_group` defines it."""
        return round_group(group, bits, peak_levels)

    @abstractmethod
    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> Weight:
        """Lay out a stack of `count` matrices of one shape and format, holding one at a time.

        A gated matrix has the gate's outputs and then the up projection's, and gives silu(gate) * up.
        """

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        scale: float = 1.0,
        out: Tensor | None = None,
        accumulate: bool = False,
        first: int = 0,
        addend: Tensor | None = None,
    ) -> Tensor:
        """scale * activation(x W^T + bias), written or added to `out`. Head h meets matrix `first` + h.

        With a gated weight, `activation` takes the place of the gate's SiLU.

        A float32 `addend` of `[tokens, outputs]` is added like a bias. For a gated weight it has the gate's outputs and
        then the up projection's.
        """

    def low_rank(
        self,
        x: Tensor,
        table: LowRankTable,
        slots: Tensor,
        out: Tensor,
        *,
        scale: float = 1.0,
        accumulate: bool = True,
        first: int = 0,
        chosen: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """scale * B A x, written or added to `out`, where each token's int32 slot says whose A and B are meant.

        Head h meets matrix `first` + h. With `chosen`, the heads of `out` are a token's choices, which meet their
        experts as in `experts`, and `x` may have one row for them all. With `weights` too, those rows are weighted and
        summed into one. An int32 `x` of `[tokens]` holds token ids, which stand for one-hot rows from `first` on.
        """
        low_rank(x, table, slots, out, scale, accumulate, first, chosen, weights)

    def refine(self, x: Tensor, weight: Weight, out: Tensor, runs: int, scale: float = 1.0) -> None:
        """`out` estimates `linear`. In each row, the `runs` runs with the highest peaks get their true values."""
        width = out.shape[1]
        peaks = F.pad(out, (0, -width % RUN_LENGTH), value=-torch.inf).unflatten(1, (-1, RUN_LENGTH)).amax(2)
        best = peaks.argsort(dim=1, descending=True, stable=True)[:, :runs]
        chosen = torch.zeros_like(peaks, dtype=torch.bool).scatter_(1, best, True).repeat_interleave(RUN_LENGTH, 1)
        out.copy_(torch.where(chosen[:, :width], self.linear(x, weight, scale=scale), out))

    def pack_filter(self, weight: Tensor) -> Any:
        """Lay out a convolution's float32 `[outputs, inputs, *size]`, which has one or two dimensions of size."""
        return weight

    def convolve(
        self, x: Tensor, filter: Any, bias: Tensor, activation: Activation | None, stride: int, dilation: int
    ) -> Tensor:
        """From float32 `[batch, *size, inputs]` to `[batch, *size, outputs]`, without padding."""
        y = (F.conv1d if x.ndim == 3 else F.conv2d)(x.movedim(-1, 1), filter, bias, stride, 0, dilation)
        return (ACTIVATIONS[activation](y) if activation else y).movedim(1, -1).contiguous()

    def snake(self, x: Tensor, frequencies: Tensor, heights: Tensor) -> Tensor:
        """x + height * sin(frequency * x)^2, with a frequency and a height for each column."""
        return x.addcmul((x * frequencies).sin_().square_(), heights)

    @abstractmethod
    def embed(self, table: Tensor | Weight, tokens: Tensor, scale: float, out: Tensor, first: int = 0) -> None:
        """Write the scaled rows of int32 `tokens`. The table starts at token `first`; tokens outside it give zeros.

        A quantized table is a stack of one matrix.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32) and their weights, `[tokens, top_k]`. `bias` sways only the choice."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        gate_up: Weight,
        down: Weight,
        chosen: Tensor,
        weights: Tensor,
        out: Tensor,
        first: int = 0,
        swiglu: SwigluVariant | None = None,
        *,
        addend: Tensor | None = None,
        neurons: Tensor | None = None,
    ) -> None:
        """Add the weighted outputs of each token's chosen experts to `out`.

        The stacks start at expert `first`, and choices outside them are skipped.

        LoRA needs the last two, which are contiguous. A float32 `addend` of `[tokens, top_k, 2 * width]` is added to
        the gate and the up projection of each choice. `neurons` of `[tokens, top_k, width]` get the inputs of `down`.
        """

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        """Layer norm of each row, or RMS norm when there is no bias. `out` may be `x`."""

    def add_norm(self, x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of `x`, after `move_into(x, branch)`."""
        self.host(partial(move_into, x, branch))
        return self.norm(x, weight, None, eps)

    def blend_norm(self, parts: Tensor, branch: Tensor | None, query: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of a weighted sum of each token's float32 `[tokens, parts, width]`.

        The weights are the softmax of `query` times each part's RMS norm. A `branch` first moves into the first part.
        """
        if branch is not None:
            move_into(parts[:, 0], branch)
        shares = F.rms_norm(parts, [parts.shape[2]], query, eps).sum(2, keepdim=True).softmax(1)
        return self.norm((shares * parts).sum(1), weight, None, eps)

    def situ(self, gate_up: Tensor, situ: Situ) -> Tensor:
        """From `[tokens, 2 * width]` to `[tokens, width]`."""
        return situ.neurons(gate_up)

    @abstractmethod
    def cos_sin(self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float) -> Tensor:
        """What `rope` takes, from `[tokens, axes]` positions. Pair i turns by positions[axes[i]] * frequencies[i]."""

    @abstractmethod
    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        """Rotate each head, in place or into `out`. `cos_sin` is `[tokens, width]`: cosines, then sines.

        Pairs are (2i, 2i + 1) if `adjacent`, else (i, i + width / 2).
        """

    @abstractmethod
    def new_cache(self, shape: PagedSpec, pages: int) -> Cache:
        """One layer's cache, with undefined contents."""

    @abstractmethod
    def store(
        self, cache: Cache, heads: Heads, slots: Tensor, cos_sin: Tensor | None = None, adjacent: bool = False
    ) -> None:
        """Normalize queries and keys, rotate as much of them as `cos_sin` covers, and cache keys and values.

        The queries change in place. The keys may.
        """

    @abstractmethod
    def cached_keys(self, cache: Cache, pages: Tensor, length: int) -> Tensor:
        """The first `length` keys of the sequence that has these pages, as `[length, heads, width]`."""

    @abstractmethod
    def paged_attention(
        self,
        q: Tensor,
        cache: Cache,
        paging: Paging,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the cache. Consecutive query heads share a cached head.

        With a `window`, a token sees only that many keys, its own included, and what lies before them may hold
        anything. `sinks` has a float32 score for each query head, which joins the softmax and has no value.
        """

    @abstractmethod
    def store_index_keys(
        self, cache: IndexCache, raw_keys: Tensor, slots: Tensor, cos_sin: Tensor, gain: Tensor, eps: float
    ) -> None:
        """Cache an indexer's `[tokens, width]`, and give each group that they finish its key.

        That is the RMS norm of the mean of the group's raw keys, with its start rotated as for the group's first token.
        """

    @abstractmethod
    def select_groups(self, q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
        """Each token's best `count` whole groups. Of groups with equal scores, the earlier ones are taken.

        A group's score is the sum, over the heads of `q`, of those products with its key that are positive.
        """

    @abstractmethod
    def sparse_attention(self, q: Tensor, cache: Cache, selection: Selection, group_size: int, scale: float) -> Tensor:
        """Attention of each token over its own selection from the cache, which is not latent."""

    @abstractmethod
    def stream_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """An RMS norm of each stream of `[tokens, streams, width]`, with a gain of `[streams, width]`.

        In this op and the next three, a token's streams are adjacent in memory.
        """

    @abstractmethod
    def mix_streams(self, x: Tensor, logits: Tensor) -> Tensor:
        """The sum over the streams of x * sigmoid(logits)."""

    @abstractmethod
    def add_to_streams(self, streams: Tensor, branch: Tensor, logits: Tensor) -> None:
        """Add `[tokens, width]` to each float32 stream, times 2 * sigmoid of its logit, and leave zeros in `branch`."""

    @abstractmethod
    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        """`value` for each stream, times the sigmoid of the signed square root of query . key / sqrt(width)."""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        """Attention without a cache, in memory linear in the tokens. Query i sees keys [begins[i], ends[i])."""

    @abstractmethod
    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        """SiLU of a convolution over each sequence's tokens, channel by channel. `weight` is `[taps, channels]`.

        `history` is float32 `[slots, taps - 1, channels]`: each sequence's latest inputs, which this brings up to date.
        """

    @abstractmethod
    def delta_rule(self, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
        """The gated delta rule, with float32 `states` of `[slots, value heads, key width, value width]`.

        Queries and keys are scaled to length 1, and queries then by 1 / sqrt(key width). For each token and head:

            S = decay * S;  S += k (beta * (v - S^T k))^T;  output = S^T q
        """

    @abstractmethod
    def gate(
        self, x: Tensor, gates: Tensor, activation: GateActivation, gain: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        """x * activation(gates), for `[tokens, heads, width]`. With a `gain`, each head of x is first RMS-normed."""

    def packed_attention(self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
        """Attention in both directions within each sequence. int32 `starts` has their first rows, and then the end."""
        lengths = starts.diff()
        begins = starts[:-1].repeat_interleave(lengths, output_size=len(q))
        return self.attention(q, k, v, begins, starts[1:].repeat_interleave(lengths, output_size=len(q)), scale)

    def sample(self, scores: Tensor, settings: Tensor) -> Tensor:
        """Returns an int64 token for each row, whose float64 `settings` are temperature, min-p, top-k, top-p and a
        random number.

        They apply in that order, as in vLLM, and of equal tokens the first are kept. The random number then picks
        along the vocabulary. A temperature of 0 gives the best token.
        """
        peaks, best = scores.max(1)
        temperature, min_p, top_k, top_p, uniform = settings.split(1, dim=1)
        weights = ((scores - peaks[:, None]) / temperature.float()).exp()
        weights = weights.where(weights >= min_p.float(), 0)
        ranked, order = weights.sort(dim=1, descending=True, stable=True)
        ranks = torch.arange(scores.shape[1], device=scores.device)
        running = (ranked * (ranks < top_k)).cumsum(1, dtype=torch.float64)
        kept = (ranks <= (running < top_p * running[:, -1:]).sum(1, keepdim=True)) & (ranks < top_k)
        running = (weights * kept.scatter(1, order, kept)).cumsum(1, dtype=torch.float64)
        picked = (running <= uniform * running[:, -1:]).sum(1)
        return picked.where(temperature[:, 0] > 0, best).masked_fill(~peaks.isfinite(), NOT_FINITE)

    def codec(self, bits: int) -> Codec:
        return Codec(bits)

    def report(self) -> KernelReport:
        return KernelReport()

    def batch_sizes(self, most: int) -> Sequence[int]:
        """The sizes to capture at start-up, to which decode steps are padded. If none, each is captured as it comes."""
        return ()

    def host(self, work: Callable[[], object]) -> None:
        """Do something that is not an op, such as a collective. In a captured step it is done at every replay."""
        work()

    def pause(self, work: Callable[..., object], *tensors: Tensor) -> None:
        """A host call, `work(*tensors)`, that may read results and decide what to run: no graph can hold it."""
        self.host(partial(work, *tensors))

    def choose_alike(self, store: Any) -> None:
        """A backend that chooses among kernels takes the same as the other ranks that use this store of torch's."""

    @property
    def warming_up(self) -> bool:
        return False

    def warm_up(self) -> AbstractContextManager[None]:
        """Ops called in here get ready for any number of tokens, and their results are undefined."""
        return nullcontext()

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """A faster way to repeat `step`, which must consist of ops and views on fixed buffers. It may run it."""
        return step


Ops = Backend[Any, Any]


def move_into(x: Tensor, branch: Tensor) -> None:
    """Add `branch` to `x`, and leave zeros in its place."""
    x.add_(branch)
    branch.zero_()
