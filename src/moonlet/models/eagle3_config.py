"""The config of an EAGLE-3 draft, which SpecForge, speculators and ModelOpt each lay out differently."""

from dataclasses import dataclass

from moonlet.common.errors import LoadError
from moonlet.layers.decoder import DecoderConfig
from moonlet.models.decoders.config import supports_only
from moonlet.models.decoders.gqa import GqaTextConfig
from moonlet.models.decoders.mla import MlaTextConfig
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.config_schema import JsonConfig, NonNegativeInt, OneOrMoreNames, PositiveInt, parse_config


class _DraftFile(JsonConfig):
    architectures: OneOrMoreNames | None = None
    speculators_model_type: str | None = None
    transformer_layer_config: Config = {}
    eagle_config: Config = {}


class Eagle3Options(JsonConfig):
    model_type: str | None = None
    draft_vocab_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] = []
    fc_norm: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class Eagle3Config:
    layer: GqaTextConfig | MlaTextConfig  # the draft's one decoder layer
    options: Eagle3Options
    target_layers: tuple[int, ...]  # the draft reads the residual stream as it enters these layers of the target


def draft_config(draft: Checkpoint, target: DecoderConfig) -> Eagle3Config:
    """Raises if the checkpoint is not a draft for this target."""
    sections = draft.parse(_DraftFile)
    kind = str(sections.architectures or sections.speculators_model_type)
    if "eagle3" not in kind.lower():
        raise LoadError(f"{draft.name} is {kind}, and not an EAGLE-3 draft.")

    keys = draft.config | sections.transformer_layer_config | sections.eagle_config
    keys["num_hidden_layers"] = keys.get("num_hidden_layers") or 1
    keys["max_position_embeddings"] = target.context_length
    file = draft.describe("config.json")
    layer: GqaTextConfig | MlaTextConfig
    if keys.get("kv_lora_rank"):
        layer = parse_config(keys, MlaTextConfig, file)
    else:
        layer = parse_config(keys, GqaTextConfig, file)
    options = parse_config(keys, Eagle3Options, file)

    supports_only(layer, num_hidden_layers=1, hidden_act="silu", mlp_bias=False)
    _check_same(draft, "hidden size", layer.hidden_size, target.hidden)
    _check_same(draft, "vocabulary", layer.vocab_size, target.vocabulary)
    target_layers = _target_layers(options, target.layers)
    if not all(0 <= number <= target.layers for number in target_layers):
        raise LoadError(f"The draft {draft.name} reads layers {target_layers}, and the model has {target.layers}.")
    return Eagle3Config(layer, options, tuple(target_layers))


def _check_same(draft: Checkpoint, what: str, own: int, targets: int) -> None:
    if own != targets:
        raise LoadError(f"The draft {draft.name} has a {what} of {own:,}, and the model one of {targets:,}.")


def _target_layers(options: Eagle3Options, num_layers: int) -> list[int]:
    given = options.eagle_aux_hidden_state_layer_ids
    if not given:
        return [2, num_layers // 2, num_layers - 3]
    if given[0] == 1:  # such a list numbers the layers whose outputs are read, and not their inputs
        return [number + 1 for number in given]
    return given
