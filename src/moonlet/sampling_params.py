"""Where vLLM's scripts import these from."""

from moonlet.common.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
