"""Mistral is Llama's decoder with a sliding window, and Mixtral adds experts."""

from moonlet.models.decoders.gqa import SlidingTextConfig, gqa_decoder
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import NonNegativeFloat, PositiveFloat
from moonlet.weights.loader import Loader


class MixtralConfig(SlidingTextConfig, kw_only=True):
    rms_norm_eps: NonNegativeFloat = 1e-5
    rope_theta: PositiveFloat | None = 1e6

    @property
    def expert_width(self) -> int:
        return self.dense_width


def mistral(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(SlidingTextConfig), load))


def mixtral(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(MixtralConfig), load))


MISTRAL = Family(mistral, TemplatePrompter)
MIXTRAL = Family(mixtral, TemplatePrompter)
