"""timm's models."""

import difflib
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from medquorum.errors import InputError


def create(name: str, shape: tuple[int, ...], classes: int, weights: dict[str, Tensor] | None) -> nn.Module:
    """With no `classes`, a backbone. timm fits pretrained weights to the channels, and replaces the head."""
    settings: dict[str, Any] = {"in_chans": shape[0], "num_classes": classes}
    if len(shape) != 3:
        raise InputError(
            f'timm:{name} takes flat images, and these are volumes.\nUse "cnn", or your own model.'
        )
    if getattr(_description(name), "fixed_input_size", False):
        settings["img_size"] = shape[1:]
    if weights:
        # Not timm's own loaders, some of which unpickle.
        source = {"state_dict": weights, "custom_load": False}
        settings |= {"pretrained": True, "pretrained_cfg_overlay": source}
    return timm.create_model(name, **settings)


def download(name: str, instead: str) -> Path:
    repository = getattr(_description(name), "hf_hub_id", None)
    if not repository:
        raise InputError(f"timm has no pretrained weights for {name}.\nRemove model.weights, or name a file.")
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except OSError as error:
        raise InputError(
            f"model.safetensors of {repository} could not be fetched from Hugging Face "
            f"({type(error).__name__}).\nFetch it on another machine, and {instead}."
        ) from error


def _description(name: str) -> object:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=1)
        fix = f'Did you mean "timm:{close[0]}"?' if close else "timm.list_models() names those it has."
        raise InputError(f'timm {timm.__version__} has no model "{name}".\n{fix}')
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"timm:{name}: {error}\nCorrect what follows the dot, or leave it out.") from None
