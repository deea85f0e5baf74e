"""How a model is loaded and run. The command line and the Python API both make this one object."""

from dataclasses import dataclass, fields
from typing import Any, Self, get_type_hints

from moonlet.common.errors import LoadError
from moonlet.config.cache import CacheConfig
from moonlet.config.device import DeviceConfig, OffloadConfig
from moonlet.config.lora import LoraConfig
from moonlet.config.model import ModelConfig
from moonlet.config.options import choices_of, flag_name, hash_values
from moonlet.config.parallel import ParallelConfig
from moonlet.config.requests import ChatConfig, MediaConfig, SamplingConfig
from moonlet.config.scheduler import SchedulerConfig
from moonlet.config.speculative import SpeculativeConfig

_GPU_ONLY = ("gpu_memory_utilization", "cpu_moe", "n_cpu_moe", "cpu_offload_gb", "kv_offloading_size")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: ModelConfig
    device: DeviceConfig
    speculative: SpeculativeConfig
    offload: OffloadConfig
    parallel: ParallelConfig
    scheduler: SchedulerConfig
    cache: CacheConfig
    sampling: SamplingConfig
    chat: ChatConfig
    media: MediaConfig
    lora: LoraConfig

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Takes the flags by their names with underscores, and gives each to the config that has it."""
        unknown = flags.keys() - OPTIONS.keys()
        if unknown:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        configs = {}
        for name, config_class in _CONFIG_CLASSES.items():
            own_flags = {each.name: flags[each.name] for each in fields(config_class) if each.name in flags}
            configs[name] = config_class(**own_flags)
        return cls(**configs)

    def flags(self) -> dict[str, Any]:
        return {name: value for config in vars(self).values() for name, value in vars(config).items()}

    def with_flags(self, **changes: Any) -> Self:
        return self.from_flags(**self.flags() | changes)

    def following(self, leader: Self) -> Self:
        """Returns the leader's config, with this one's values for the options that describe a machine."""
        local = {name: value for name, value in self.flags().items() if OPTIONS[name].metadata.get("per_machine")}
        return leader.with_flags(**local)

    @property
    def all_seqs(self) -> int:
        """The most sequences that run at once, over all engines."""
        return self.scheduler.max_num_seqs * self.parallel.data_parallel_size

    @property
    def offloading_bytes(self) -> int:
        """The CPU memory that each GPU rank may fill with offloaded pages of the KV cache."""
        if not self.cache.enable_prefix_caching:
            return 0
        return int(self.cache.kv_offloading_size * 2**30) // self.parallel.ranks

    def weights_hash(self) -> str:
        """Covers the options that change a rank's packed weights."""
        return hash_values(self.model.compute_hash(), self.parallel.compute_hash())

    def pages_hash(self) -> str:
        """Covers the options that change the keys and values computed for a prompt."""
        return hash_values(
            self.weights_hash(),
            self.cache.compute_hash(),
            self.device.compute_hash(),
            self.parallel.all_reduce_quantization,
        )

    def without_effect(self, gpu: bool) -> list[str]:
        """Returns a notice for each option that was changed in vain. If results depend on it, that is an error."""
        changed = {name for name, value in self.flags().items() if value != OPTIONS[name].default}
        if gpu and self.device.batch_invariant:
            raise LoadError("--batch-invariant is not supported on a GPU, where results depend on the batch.")
        unused = [] if gpu else [name for name in _GPU_ONLY if name in changed]
        notices = [f"{flag_name(name)} has no effect: the model runs on a CPU." for name in unused]
        if not gpu and "kv_cache_dtype" in changed and self.model.dtype == "float32":
            raise LoadError("--kv-cache-dtype does not work with --dtype float32 on a CPU, which rounds nothing.")
        if not self.cache.enable_prefix_caching:
            tiers = [name for name in ("prefix_cache_dir", "kv_offloading_size") if name in changed]
            notices += [f"{flag_name(name)} has no effect: prefix caching is off." for name in tiers]
        if "prefix_cache_size" in changed and not self.cache.prefix_cache_dir:
            notices.append("--prefix-cache-size has no effect without --prefix-cache-dir.")
        return notices + self.speculative.notices() + self.lora.notices()


_CONFIG_CLASSES = get_type_hints(EngineConfig)

# Every config's fields by name, and the values that each may take if it has a fixed set.
OPTIONS = {each.name: each for config_class in _CONFIG_CLASSES.values() for each in fields(config_class)}
CHOICES = {name: choices_of(each) for name, each in OPTIONS.items() if choices_of(each)}
