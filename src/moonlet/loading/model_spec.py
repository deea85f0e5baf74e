"""Says which model is to be loaded, and finds what a rank needs by building its network without reading a weight."""

import logging
from dataclasses import dataclass, replace

import torch

from moonlet.cache.layout import CacheNeeds
from moonlet.common.errors import LoadError
from moonlet.common.pooling import Task
from moonlet.config.engine import EngineConfig
from moonlet.distributed.rank import Rank
from moonlet.inputs.media.reader import MediaReader
from moonlet.kernels.interface import CPU
from moonlet.kernels.reference import Reference
from moonlet.loading.draft import open_draft, with_draft, with_mtp_head
from moonlet.loading.needs import MemoryNeeds, widening_notices
from moonlet.loading.pooling import checked_pooling, input_limit, refuse_split_encoder, with_encoder_dtype
from moonlet.models.family import EncoderFamily, Family, Network, Wanted
from moonlet.models.pooling.heads import decoder_head
from moonlet.models.pooling.spec import PoolingSpec
from moonlet.models.pooling.text_encoder import TextEncoder
from moonlet.models.prompter import Prompter
from moonlet.models.registry import family_of, refusal
from moonlet.weights.checkpoint import Checkpoint, UnknownArchitecture
from moonlet.weights.loader import Loader, WeightInfo
from moonlet.weights.lora.opening import count_numbers, files_on_disk
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import QUANTIZED, Policy
from moonlet.weights.quantization.calibrated import CALIBRATED
from moonlet.weights.routing_log import RoutingLog
from moonlet.weights.source import Source

log = logging.getLogger(__name__)

# In vLLM, --quantization may also name a kernel. These are the stored formats that each such name stands for.
_METHODS_BY_KERNEL = {
    "gptq_marlin": ("gptq",),
    "awq_marlin": ("awq",),
    "moe_wna16": ("gptq", "awq"),
    "modelopt_fp4": ("modelopt",),
    "inc": ("auto-round",),
}


@dataclass(frozen=True)
class ModelSpec:
    """Everything that decides what a rank builds."""

    settings: EngineConfig
    checkpoint: Checkpoint
    family: Family | EncoderFamily
    draft: Checkpoint | None = None
    pooling: PoolingSpec | None = None  # It is None if the model generates.

    @classmethod
    def of(cls, settings: EngineConfig, update: bool = True) -> "ModelSpec":
        try:
            checkpoint = open_checkpoint(settings, update)
        except UnknownArchitecture as error:
            raise refusal(error.name, error.architecture, has_experts=error.has_experts) from None
        if checkpoint.adapter:
            settings = settings.with_flags(enable_lora=True)
        family = family_of(checkpoint)
        pooling = checked_pooling(settings, checkpoint, family)
        if pooling and settings.lora.enabled:
            raise LoadError("LoRA adapters work only with models that generate; merge the adapter into this one.")
        if isinstance(family, EncoderFamily):
            settings = with_encoder_dtype(settings)
        return cls(settings, checkpoint, family, open_draft(settings, update), pooling)

    def __post_init__(self) -> None:
        asked = self.settings.model.quantization
        stored = self.checkpoint.quantization
        if asked is None or asked in QUANTIZED:
            return
        if stored not in _METHODS_BY_KERNEL.get(asked, (asked,)):
            raise LoadError(f"--quantization is {asked}, but {self.checkpoint.name} is {stored or 'not quantized'}.")

    @property
    def has_dummy_weights(self) -> bool:
        return self.settings.model.load_format == "dummy"

    @property
    def tasks(self) -> frozenset[Task]:
        return self.pooling.tasks if self.pooling else frozenset(["generate"])

    def changed(self, **flags: object) -> "ModelSpec":
        return replace(self, settings=self.settings.with_flags(**flags))

    def rank(self, number: int) -> Rank:
        """Ranks are numbered by data-parallel engine, within that by pipeline stage, and within that by TP rank."""
        parallel = self.settings.parallel
        dp_rank, number_in_engine = divmod(number, parallel.ranks)
        pp_rank, tp_rank = divmod(number_in_engine, parallel.tensor_parallel_size)
        rank = Rank(
            tp_rank=tp_rank,
            tp_size=parallel.tensor_parallel_size,
            pp_rank=pp_rank,
            pp_size=parallel.pipeline_parallel_size,
            expert_parallel=parallel.enable_expert_parallel,
        )
        if parallel.shares_experts:
            return replace(rank, dp_rank=dp_rank, dp_size=parallel.data_parallel_size)
        return rank

    def source(self, device: torch.device = CPU) -> Source:
        """Returns a source whose tensors can be read, so it downloads the weights if need be."""
        if self.has_dummy_weights:
            return self.checkpoint.dummy(self.settings.sampling.seed or 0, device)
        self.checkpoint.shards()
        return self.checkpoint.source()

    def build(self, loader: Loader) -> Network:
        assert isinstance(self.family, Family)
        if self.checkpoint.quantization == CALIBRATED:
            loader = replace(loader, policy=loader.policy.for_calibrated())
        wanted = Wanted(media=not self.settings.model.language_model_only, speech=self.settings.model.speech)
        if self.pooling:
            network = self.family.network(self.checkpoint, loader, replace(wanted, head=None))
            head = decoder_head(self.checkpoint, loader, self.pooling, network.decoder.config)
            return replace(network, pooling_head=head)
        if self.settings.sampling.enable_return_routed_experts:
            network = self._with_routing_log(loader, wanted)
        else:
            network = self.family.network(self.checkpoint, loader, wanted)
        loader = loader.beside_decoder()
        if self.draft:
            return with_draft(network, self.draft, loader, self.has_dummy_weights)
        if self.settings.speculative.wants_mtp_head(self.has_dummy_weights):
            return with_mtp_head(network, loader)
        return network

    def build_encoder(self, loader: Loader) -> TextEncoder:
        assert isinstance(self.family, EncoderFamily) and self.pooling
        return self.family.encoder(self.checkpoint, loader, self.pooling)

    def _with_routing_log(self, loader: Loader, wanted: Wanted) -> Network:
        assert isinstance(self.family, Family)
        parallel = self.settings.parallel
        if parallel.pipeline_parallel_size > 1 or parallel.shares_experts:
            raise LoadError("--enable-return-routed-experts does not work with pipelines or with shared experts.")
        routing_log = RoutingLog(self.settings.scheduler.max_rows(loader.policy.platform.gpu_kernels))
        network = self.family.network(self.checkpoint, replace(loader, routing_log=routing_log), wanted)
        if not routing_log.layers:
            raise LoadError(
                f"--enable-return-routed-experts needs routed experts, and {self.checkpoint.name} has none."
            )
        return network

    def prompter(self, reader: MediaReader) -> Prompter:
        return self.family.prompter(self.checkpoint, reader)

    def survey(self, source: Source, policy: Policy, rank: int = 0) -> MemoryNeeds:
        """Returns a rank's needs, after checking the name and shape of every tensor against the source."""
        if self.has_dummy_weights:
            return self.measure(source, policy, rank, estimating=True)
        needs = self.measure(source, policy, rank, estimating=False)
        source.check_all_used()
        if rank == 0:
            for notice in *self.checkpoint.notices, *widening_notices(needs.weights):
                log.warning(notice)
        return needs

    def estimate(self, policy: Policy, rank: int = 0) -> MemoryNeeds:
        """Is a quick `survey` that downloads no weights, and looks only at the first expert of each layer."""
        return self.measure(self._source_for_estimates(), policy, rank, estimating=True)

    def voices(self) -> list[str]:
        """Only the network knows them, so it is built as for an estimate, without reading a weight."""
        if self.pooling:
            return []
        policy = Policy.of(self.settings, gpu=False)
        loader = _surveying_loader(self._source_for_estimates(), policy, estimating=True)
        speech = self.build(loader).speech
        return list(speech.voices) if speech else []

    def _source_for_estimates(self) -> Source:
        return self.source() if self.has_dummy_weights else self.checkpoint.source_for_estimates

    def measure(self, source: Source, policy: Policy, rank: int, estimating: bool) -> MemoryNeeds:
        weights: list[WeightInfo] = []
        loader = replace(_surveying_loader(source, policy, estimating), rank=self.rank(rank), report=weights.append)
        if isinstance(self.family, EncoderFamily):
            return self._encoder_needs(self.build_encoder(loader), policy, weights)
        network = self.build(loader)
        if self.settings.lora.enabled:
            weights.append(self._adapter_needs(policy))
        config = network.decoder.config
        has_mtp_head = bool(network.draft_layers) and self.draft is None
        speculation = self.settings.speculative.speculation(policy.platform.gpu_kernels, has_mtp_head)
        cache = _cache_needs(network, policy, speculation.tokens if speculation else 0)
        return MemoryNeeds(
            policy.platform,
            weights,
            cache.token_bytes,
            input_limit(self.settings, self.pooling, config.context_length),
            config.hidden,
            network.encoder_bytes,
            has_mtp_head=has_mtp_head,
            row_width=network.decoder.row_width,
            cache=cache,
        )

    def _adapter_needs(self, policy: Policy) -> WeightInfo:
        """Counts the adapters of the launch line whole on each rank of a stage, since few factors are split."""
        lora = self.settings.lora
        adapters = [self.checkpoint.adapter] if self.checkpoint.adapter else []
        for path in lora.modules.values():
            adapters += files_on_disk(path, None, self.settings.model.download_dir)[:1]
        held = lora.slots if policy.platform.is_gpu else lora.max_cpu_loras
        largest = sorted(map(count_numbers, adapters), reverse=True)[:held]
        nbytes = sum(largest) * policy.adapter_dtype.itemsize // self.settings.parallel.pipeline_parallel_size
        return WeightInfo(nbytes, essential_bytes=0, read_bytes=0, placement=policy.home)

    def _encoder_needs(self, encoder: TextEncoder, policy: Policy, weights: list[WeightInfo]) -> MemoryNeeds:
        refuse_split_encoder(self.settings, self.checkpoint)  # The planner tries layouts that the user has not named.
        length = input_limit(self.settings, self.pooling, encoder.max_length)
        batch_bytes = (
            max(length, self.settings.scheduler.step_tokens(policy.platform.gpu_kernels)) * encoder.token_bytes
        )
        return MemoryNeeds(policy.platform, weights, 0, length, encoder.hidden_size, batch_bytes, is_text_encoder=True)


def _surveying_loader(source: Source, policy: Policy, estimating: bool) -> Loader:
    backends = dict.fromkeys(("cpu", "gpu"), Reference(policy.precision))
    return Loader(source, policy, backends, surveying=True, estimating=estimating)


def _cache_needs(network: Network, policy: Policy, draft_tokens: int) -> CacheNeeds:
    element_bytes = policy.precision.cache.itemsize
    scaled = not policy.platform.gpu_kernels and element_bytes == 1  # a CPU's 8-bit cache holds scaled integers
    return CacheNeeds.of(network.decoder.cache_specs, network.cache_specs, element_bytes, scaled, draft_tokens)
