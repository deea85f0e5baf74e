"""How much memory one rank's share of a model needs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from moonlet.cache.layout import PLAIN, CacheLayout, CacheNeeds
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.platform import Platform
from moonlet.weights.loader import WeightInfo
from moonlet.weights.policy import Offload, Placement, Policy
from moonlet.weights.units import size

_NOTEWORTHY_SHARE = 0.01  # of the weights' memory


@dataclass(frozen=True)
class MemoryNeeds:
    platform: Platform
    weights: Sequence[WeightInfo]  # in the order of loading
    token_bytes: int  # the KV cache of one token, over all of the rank's layers
    model_length: int  # the longest context that the model has positions for
    hidden_size: int = 0
    encoder_bytes: int = 0  # the working memory for encoding the largest image
    offload: Offload = field(default_factory=Offload)
    has_mtp_head: bool = False  # the engine drafts with the checkpoint's own head
    is_text_encoder: bool = False  # it keeps no cache, and `encoder_bytes` is the working memory of a batch
    row_width: int = 0  # of the residual, if a token keeps more than one hidden state
    cache: CacheNeeds = field(default_factory=CacheNeeds)
    layout: CacheLayout = PLAIN  # `among` sets it

    def among(self, ranks: Sequence[CacheNeeds]) -> "MemoryNeeds":
        """Returns the same needs, with the cache laid out as suits all the ranks of the engine."""
        return replace(self, layout=CacheLayout.of(ranks, PAGE_SIZE))

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * self.token_bytes if self.layout.is_plain else self.layout.page_bytes(self.cache, PAGE_SIZE)

    @property
    def slot_bytes(self) -> int:
        """What each running sequence takes besides its pages."""
        return self.layout.slot_bytes(self.cache)

    def sequence_bytes(self, length: int) -> int:
        """Returns what a running sequence takes of the cache, to reach this length."""
        return self.layout.pages_for(length, PAGE_SIZE) * self.page_bytes + self.slot_bytes

    @property
    def home(self) -> Placement:
        return Placement.on(self.platform)

    def with_offload(self, offload: Offload) -> "MemoryNeeds":
        policy = Policy(self.platform, offload=offload)
        weights = [weight._replace(placement=policy.placement(weight.layer)) for weight in self.weights]
        return replace(self, weights=weights, offload=offload)

    def bytes_at(self, placement: Placement) -> int:
        return sum(weight.nbytes for weight in self.weights if weight.placement == placement)

    @property
    def resident_bytes(self) -> int:
        """What the weights take of the memory that also holds the KV cache."""
        home = self.home.memory
        total = sum(weight.nbytes for weight in self.weights if weight.placement.memory == home)
        return total if self.platform.is_gpu else total + self.offload.cache_bytes

    @property
    def offloaded_bytes(self) -> int:
        home = self.home
        return sum(weight.nbytes for weight in self.weights if weight.placement != home)

    @cached_property
    def expert_bytes(self) -> list[int]:
        """The size of each layer's routed experts, up to the last layer that has any."""
        by_layer = Counter[int]()
        for weight in self.weights:
            if weight.layer is not None:
                by_layer[weight.layer] += weight.nbytes
        return [by_layer[layer] for layer in range(max(by_layer, default=-1) + 1)]

    @property
    def weight_bytes(self) -> int:
        """The size of the weights, without what widening and duplicates add."""
        return sum(weight.essential_bytes for weight in self.weights)

    @property
    def table_bytes(self) -> int:
        """The size of the tables that stay in the checkpoint's files."""
        return sum(weight.table_bytes for weight in self.weights)

    @property
    def read_bytes(self) -> float:
        """What one decoded token reads, on average."""
        return sum(weight.read_bytes for weight in self.weights)

    @property
    def bytes_by_format(self) -> Counter[str]:
        by_format = Counter[str]()
        for weight in self.weights:
            if weight.format_name:
                by_format[weight.format_name] += weight.nbytes
        return by_format

    @property
    def weight_formats(self) -> str:
        """The formats that the weights have in memory, by their share of it, as in "int4 (82%), 16-bit (18%)"."""
        by_format = self.bytes_by_format
        shares = {name: nbytes / by_format.total() for name, nbytes in by_format.most_common() if nbytes}
        shares = {name: share for name, share in shares.items() if share >= _NOTEWORTHY_SHARE}
        if len(shares) == 1:
            return next(iter(shares))
        return ", ".join(f"{name} ({share:.0%})" for name, share in shares.items())


def widening_notices(weights: Sequence[WeightInfo]) -> Iterator[str]:
    """Yields a line on what widening costs, unless it is slight, as for the matrices that MLA needs transposed."""
    widened = [weight for weight in weights if weight.widened_from and weight.essential_bytes]
    in_memory = sum(weight.nbytes for weight in widened)
    on_disk = sum(weight.essential_bytes for weight in widened)
    if in_memory - on_disk > _NOTEWORTHY_SHARE * sum(weight.nbytes for weight in weights):
        names = ", ".join(sorted({name for weight in widened for name in weight.widened_from}))
        yield (
            f"Some {names} weights have no kernel as they are stored, so they are widened: "
            f"{size(on_disk)} on disk take {size(in_memory)} of memory."
        )
