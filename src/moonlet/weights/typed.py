"""The types of the values that moonlet reads from a model's JSON files, which people edit by hand.

A number or a truth value in quotes is taken for what it says. A null counts as no value, unless it is one.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from moonlet.common.errors import LoadError


class _Kind(NamedTuple):
    description: str
    read: Callable[[Any], Any]  # raises ValueError or TypeError


def _such_that(value: Any, condition: bool) -> Any:
    if not condition:
        raise ValueError
    return value


def _unquoted(value: Any) -> Any:
    return json.loads(value.lower()) if isinstance(value, str) else value


def _number(value: Any) -> Any:
    value = _unquoted(value)
    return _such_that(value, type(value) in (int, float) and math.isfinite(value))


def _whole(least: int) -> Callable[[Any], int]:
    return lambda value: int(_such_that(number := _number(value), number % 1 == 0 and least <= number < 2**63))


def _each(read: Callable[[Any], Any], lengths: range = range(2**31)) -> Callable[[Any], list[Any]]:
    return lambda value: list(map(read, _such_that(value, isinstance(value, list) and len(value) in lengths)))


def _one_or_more(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: _each(read)(value) if isinstance(value, list) else read(value)


def _listed(value: Any, length: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * length


def _a(*types: type) -> Callable[[Any], Any]:
    return lambda value: _such_that(value, isinstance(value, types))


def _table(read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {key: read(each) for key, each in _a(dict)(value).items()}


def _between(low: float, high: float = math.inf) -> Callable[[Any], Any]:
    return lambda value: _such_that(number := _number(value), low <= number <= high)


# The first pattern that matches a key gives its kind.
_KINDS = {
    r"q_lora_rank|n_(routed|shared)_experts|num_(local_)?experts|first_k_dense_replace|num_nextn_predict_layers"
    r"|(moe|shared_expert)_intermediate_size|moe_layer_freq|accept_hidden_layer|sliding_window"
    r"|n_group|topk_group": _Kind("a whole number", _whole(0)),
    r"(q_)?group_size|num_bits|(talker_)?top_k|(?!eos_|pad_|bos_)\w+_token_id|codec_\w+_id": _Kind(
        "a whole number", _one_or_more(_whole(-1))
    ),
    r"(vt_)?(\w*hidden_size|\w*intermediate_size|num_hidden_layers|num_(attention_|key_value_)?heads)|\w*head_dim"
    r"|vocab_size|\w*position_embeddings|kv_lora_rank|num_experts_per_tok|depth|d_model|scale_factor"
    r"|encoder_(layers|attention_heads|ffn_dim)|(output|decoder)_dim|codebook_size|num_(code_groups|quantizers|mel_bins)"
    r"|n_window(_infer)?|n_fft|hop_length|sampling_rate|(temporal_)?patch_size|image_size|spatial_merge_size"
    r"|temporal_merge_kernel_size|init_pos_emb_(height|width)|pos_emb_(height|width)|(longest|shortest)_edge"
    r"|(min|max)_(pixels|frames)|in_(patch|token)_limit(_each_frame)?|patch_limit_on_one_side|talker_max_new_tokens"
    r"|max_(patches|height)|num_frames|decoder_sparse_step|bits|w_bit": _Kind("a whole number above 0", _whole(1)),
    r"\w+_eps|mscale(_all_dim)?|(talker_)?temperature": _Kind("a number, 0 or above", _between(0)),
    r"(talker_)?top_p|min_p": _Kind("a number from 0 to 1", _between(0, 1)),
    r"rope_theta|factor|(attention|routed_scaling)_factor|beta_(fast|slow)|(attention|embedding|residual)_multiplier"
    r"|logits_scaling|position_id_per_seconds|(sample_)?fps|(talker_)?repetition_penalty": _Kind(
        "a number above 0", _between(math.ulp(0))
    ),
    r"tie_word_embeddings|(attention|mlp)_bias|norm_topk_prob|use_sliding_window|rope_interleave|enable_audio_output"
    r"|do_sample|do_image_splitting|special|sym|symmetric|desc_act|static_groups": _Kind(
        "true or false", lambda value: bool(_such_that(truth := _unquoted(value), truth in (True, False)))
    ),
    r"eos_token_id": _Kind("a token's number, or a list of them", _one_or_more(_whole(0))),
    r"merge_kernel_size": _Kind(
        "one or two whole numbers", lambda value: _each(_whole(1), range(2, 3))(_listed(value, 2))
    ),
    r"weight_block_size|block_structure": _Kind("two whole numbers", _each(_whole(1), range(2, 3))),
    r"mrope_section": _Kind("three whole numbers", _each(_whole(0), range(3, 5))),
    r"upsample_rates|upsampling_ratios|deepstack_visual_indexes|mlp_only_layers": _Kind(
        "a list of whole numbers", _each(_whole(0))
    ),
    r"image_(mean|std)": _Kind("three numbers", lambda value: _each(_number, range(3, 4))(_listed(value, 3))),
    r"architectures|ignore|exclude(_modules)?|modules_to_not_convert|ignored_layers": _Kind(
        "a list of names", lambda value: _each(_a(str))(_listed(value, 1))
    ),
    r"rope_type|content|packing_format": _Kind("text", _a(str)),
    r"chat_template": _Kind("text, or a list of templates", _a(str, list)),
    r"(bos|eos|pad|unk)_token": _Kind("text", _a(str, dict)),
    r"speaker_id": _Kind("an object of whole numbers", _table(_whole(0))),
    r"weight_map": _Kind("an object of file names", _table(_a(str))),
    r"added_tokens_decoder|config_groups|quantized_layers|layer_quant_config": _Kind(
        "an object of objects", _table(_a(dict))
    ),
    r"(text|vision|audio|thinker|talker|code2wav|code_predictor|quantization|sparsity|extra|global_quant)_config"
    r"|rope_(scaling|parameters)|media_proc_cfg|video_sampling|(image|video)_processor"
    r"|(max_image_)?size|weights": _Kind("an object", _a(dict)),
}
_NULL_IS_A_VALUE = "q_lora_rank", "n_routed_experts", "n_shared_experts", "sliding_window"
_KEYED_BY_NAMES = "weight_map", "speaker_id", "extra_config", "quantized_layers"


def typed(contents: dict[str, Any], file: str, path: str = "") -> dict[str, Any]:
    """Raises for a value that cannot be of its key's kind."""
    found = {}
    for key, value in contents.items():
        kind = next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, key)), None)
        if kind and value is None and key not in _NULL_IS_A_VALUE:
            continue
        if kind and value is not None:
            value = _read(kind, value, f"{path}{key} in {file}")
        nested = isinstance(value, dict) and key not in _KEYED_BY_NAMES
        found[key] = typed(value, file, f"{path}{key}.") if nested else value
    return found


def _read(kind: _Kind, value: Any, place: str) -> Any:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return kind.read(value)
    raise LoadError(f"{place} must be {kind.description}, not {json.dumps(value)[:60]}.")
