"""The KV cache, and the slower tiers of the prefix cache."""

from dataclasses import dataclass
from typing import Literal

from moonlet.config.options import Options, hash_values, option


@dataclass(frozen=True, kw_only=True)
class CacheConfig(Options):
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = "auto"
    kv_cache_memory_bytes: int | None = option(None, minimum=1)
    enable_prefix_caching: bool = True
    prefix_cache_dir: str | None = None
    prefix_cache_size: int = option(32 * 2**30, minimum=1)
    kv_offloading_size: float = option(0, minimum=0)  # in GiB, summed over an engine's ranks

    def compute_hash(self) -> str:
        """Covers the options that change the bytes of a page."""
        return hash_values(self.kv_cache_dtype)
