"""Makes a configuration of transformers small, by what the names of its settings say."""

import re
from typing import Any

Settings = dict[str, Any]

WORDS = 160
SPECIAL_WORDS = 32
"""Special tokens are given numbers below this, and feeds use the others."""

_DEPTH = r"(.*_)?(n_?layers?|layers|depth|depths|num_blocks|num_res_blocks|blocks_per_stage|numb_of_layers)"
_LAYER_NUMBERS = r".*(indices|indexes|idxs|layer_ids|feature_layer)"
_WIDTH = r"size|dim|dimension|d_model|channels?|width|embd|rank|units|filters"
_NOT_WIDTH = r"image|img|patch_size|window|vocab|position|chunk|kernel|block|crop|grid|context|hop|frame"
_UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|n_shared_experts|vocab_size"
"""Some families have no default for these, and leave them to each checkpoint."""

_SHALLOW = [
    (r"first_k_dense_replace|num_dense_layers", 1),
    (r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers", 0),
    (r"(.*_)?vocab(_size.*)?", WORDS),
    (r".*(experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts)", 2),
    (r"(mamba_)?n_groups?|topk_group|n_shared_experts", 1),
    (r".*experts|.*expert_num", 4),
    (r"sliding_window(_size)?|local_attention|attention_chunk_size|(mamba_)?chunk_size", 8),
    (r"index_topk", 16),
    (r"max_position_embeddings|n_positions", 512),
    (r"max_source_positions", 64),
    (r"num_queries|num_detection_tokens", 10),
    (r".*(intermediate|ffn|ff_|feedforward|feed_forward|mlp)_?(hidden_)?(size|dim).*", 96),
    (r"d_ff|d_inner|dim_feedforward", 96),
]
"""The largest value of each setting, by the first pattern that its name matches."""


def shrunk(settings: Settings, width: int | None, head: int | None) -> Settings:
    """Layers are `width` wide, and attention heads `head`. None leaves them as they are."""
    limits = list(_SHALLOW)
    if width:
        heads = max(1, width // head)
        limits += [
            (r".*(key_value|kv|query)_(heads?|groups)", max(1, heads // 2) if _grouped(settings) else heads),
            (r"mamba_d_head", 2 * head),
            (r"mamba_d_ssm", 2 * width),
            (r"qk_(rope|nope)_head_dim|rotary_dim", head // 2),
            (r".*(head_dim|head_size|d_head|dim_head)|d_kv|kv_channels", head),
            (r".*_heads?", heads),
            (rf"(?!.*({_NOT_WIDTH})).*({_WIDTH})", width),
        ]
    small = {name: _shrunk(name, value, limits, width, head) for name, value in settings.items()}
    _keep_kinds_of_layer(settings, small)
    _renumber_special_tokens(small)
    patch, image = small.get("patch_size"), small.get("image_size")
    if width and type(patch) is int and type(image) is int:
        small["image_size"] = min(image, patch * max(4, 64 // patch))
    return small


def _shrunk(name: str, value: Any, limits: list[tuple[str, int]], width: int | None, head: int | None) -> Any:
    if isinstance(value, dict):
        return shrunk(value, width, head) if all(isinstance(key, str) for key in value) else value
    if isinstance(value, list | tuple) and all(type(x) is int for x in value):
        if re.fullmatch(_DEPTH, name) and not name.endswith("layers"):
            return [min(x, 2 if stage == 0 else 1) for stage, x in enumerate(value)]
        if name == "conv_dim" and width:
            return [min(x, width) for x in value]
    if name == "backbone" and value == "resnet50":
        return "test_resnet"
    limit = next((limit for pattern, limit in limits if re.fullmatch(pattern, name)), value)
    if value is None and re.fullmatch(_UNSET, name):
        return limit
    return min(value, limit) if type(value) is int else value


def _grouped(settings: Settings) -> bool:
    return settings.get("num_key_value_heads") != settings.get("num_attention_heads")


def _keep_kinds_of_layer(settings: Settings, small: Settings) -> None:
    """Two layers stay, or one of each kind, as lists with an entry for each layer tell them apart."""
    for name, depth in settings.items():
        if type(depth) is int and depth > 2 and re.fullmatch(_DEPTH, name) and small[name] == depth:
            lists = {key: x for key, x in settings.items() if isinstance(x, list | tuple) and len(x) == depth}
            kinds = list(zip(*lists.values())) or [()]
            kept = sorted({kinds.index(kind) for kind in kinds})[:4]
            fewest = max(2, len(settings.get("out_indices") or ()))
            kept = kept if len(kept) >= fewest else list(range(fewest))
            small[name] = len(kept)
            small.update({key: [x[layer] for layer in kept] for key, x in lists.items()})
            _renumber_layers(small, depth, kept)


def _renumber_layers(small: Settings, depth: int, kept: list[int]) -> None:
    """Settings that name layers, such as those whose features are read, must name ones that are left."""
    if "stage_names" in small and len(small["stage_names"] or ()) == depth + 1:
        del small["stage_names"]
        small["out_features"] = None
    if overrides := small.get("per_layer_config"):
        overrides = {int(layer): x for layer, x in overrides.items()}
        small["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    for name, value in small.items():
        if re.fullmatch(_LAYER_NUMBERS, name) and isinstance(value, list | tuple) and value:
            small[name] = list(range(len(kept)))[-len(value) :]


def _renumber_special_tokens(small: Settings) -> None:
    for name, value in small.items():
        if re.search("token_(id|index)$|pad_index$", name):
            if isinstance(value, list):
                small[name] = [x % SPECIAL_WORDS for x in value]
            elif type(value) is int and value > 0:
                small[name] = value % SPECIAL_WORDS
