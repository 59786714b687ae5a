"""A family of transformers is a model type of its automatic classes, built from its default configuration."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from benchmarks.sweep.cases import EXPORTERS, Case
from benchmarks.sweep.libraries import transformers
from benchmarks.sweep.shrinking import SPECIAL_WORDS, WORDS, shrunk
from benchmarks.sweep.subjects import LAYERS, Subject, Tensors, at_most, image_sizes

PARAMETERS = 60e6
TOKENS = 12, 7, 40, 37
FRAMES = 96, 64, 160, 133
SAMPLES = 4000, 3200, 6400, 5003
"""The lengths of each kind of feed, in the order of `image_sizes`."""

OPTIONAL = "input_ids", "pixel_values", "input_features", "input_values", "decoder_input_ids", "bbox"
"""Many networks give these a default, and still need them."""


@cache
def _classes() -> dict[str, str]:
    """The bare network where there is one, and else the first with a head."""
    modeling_auto = transformers.models.auto.modeling_auto
    tables = [
        table
        for name, table in vars(modeling_auto).items()
        if name.endswith("_MAPPING_NAMES") and name.startswith("MODEL")
    ]
    classes = {}
    for table in modeling_auto.MODEL_MAPPING_NAMES, *tables:
        for family, names in table.items():
            classes.setdefault(family, names if isinstance(names, str) else names[0])
    return classes


def families() -> list[str]:
    return sorted(_classes())


def attempts(case: Case) -> Iterator[Callable[[], Subject]]:
    for width, head in (64, 16), (256, 128), (None, None):
        for every_input in True, False:
            yield partial(_build, case, width, head, every_input)


def _build(case: Case, width: int | None, head: int | None, every_input: bool) -> Subject:
    """The exporters lack the grouped GEMM that experts use by default. `torch.compile` gets the default."""
    kind = getattr(transformers, _classes()[case.family])
    defaults = transformers.CONFIG_MAPPING[case.family]()
    is_batched = case.form in EXPORTERS and kind._can_set_experts_implementation()
    settings = shrunk(defaults.to_dict(), width, head)
    config = type(defaults).from_dict(settings, experts_implementation="batched_mm" if is_batched else None)
    _without_cache(config)
    with at_most(PARAMETERS):
        network = kind(config).float()
    arguments = inspect.signature(network.forward).parameters
    names = [
        name
        for name, argument in arguments.items()
        if (argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD)
        or name == network.main_input_name
        or (name in OPTIONAL and (every_input or name == "decoder_input_ids"))
    ]
    masks = [name.replace("input_ids", "attention_mask") for name in names]
    names += [mask for mask in masks if mask in arguments and mask not in names]
    return Subject(kind.__name__, network, partial(_feeds, network, names))


def _without_cache(config: transformers.PreTrainedConfig) -> None:
    config.use_cache = False
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _without_cache(part)


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of the names that the configuration has, or else that one of its parts has."""
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = (part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig))
    return next((value for part in parts if (value := _setting(part, *names)) is not None), default)


def _feeds(network: Any, names: list[str], batch: int, size: int) -> Tensors:
    feeds = {name: _feed(network, name, batch, size) for name in names}
    marker = _setting(network.config, "image_token_id")
    if marker is not None and {"input_ids", "pixel_values"} <= feeds.keys():
        # The prompt starts with a marker for each of the picture's features.
        features = network.get_image_features(feeds["pixel_values"][:1], return_dict=True).pooler_output[0]
        markers = torch.full((batch, features.shape[:-1].numel()), marker)
        feeds["input_ids"] = torch.cat([markers, feeds["input_ids"]], 1)
        feeds["attention_mask"] = torch.cat([torch.ones_like(markers), feeds["attention_mask"]], 1)
    return feeds


def _feed(network: Any, name: str, batch: int, size: int) -> torch.Tensor:
    setting = partial(_setting, network.config)
    words = min(WORDS, setting("vocab_size", default=WORDS))
    first_word = SPECIAL_WORDS if words == WORDS else 3
    match name:
        case "input_ids":
            return torch.randint(first_word, words, (batch, TOKENS[size]))
        case "decoder_input_ids":
            return torch.randint(first_word, words, (batch, TOKENS[size] - 2))
        case "attention_mask":
            lengths = TOKENS[size] - 3 * torch.arange(batch)
            return (torch.arange(TOKENS[size]) < lengths[:, None]).long()
        case "decoder_attention_mask":
            return torch.ones(batch, TOKENS[size] - 2, dtype=torch.int64)
        case "bbox":
            return torch.randint(100, (batch, TOKENS[size], 4)).sort().values
        case "pixel_values" | "pixel_values_videos":
            image = setting("image_size", default=64)
            if setting("patch_size") is None:
                image = 64
            height, width = (image, image) if isinstance(image, int) else image
            video = name.endswith("videos") or getattr(network.config, "num_frames", None)
            frames = [setting("num_frames", default=4)] if video else []
            return torch.randn(
                batch, *frames, setting("num_channels", default=3), *image_sizes(height, width)[size]
            )
        case "input_values":
            if bins := setting("num_mel_bins"):
                return torch.randn(batch, setting("max_length", default=FRAMES[size]), bins)
            codec = hasattr(network, "encode")
            return torch.randn(
                batch, *([setting("audio_channels", default=1)] if codec else []), SAMPLES[size]
            )
        case "input_features":
            first = next(module for module in network.modules() if isinstance(module, LAYERS))
            if isinstance(first, torch.nn.Conv1d):
                positions = setting("max_source_positions") if setting("num_mel_bins") else None
                return torch.randn(batch, first.in_channels, 2 * positions if positions else FRAMES[size])
            bins = (
                first.in_features
                if isinstance(first, torch.nn.Linear)
                else setting("num_mel_bins", default=80)
            )
            return torch.randn(batch, FRAMES[size], bins)
        case "past_values":
            channels = [setting("num_input_channels")] if setting("num_input_channels") else []
            return torch.randn(batch, setting("context_length"), *channels)
    raise NotImplementedError(f"no rule makes the input {name}")
