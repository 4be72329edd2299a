"""Parsing the generator settings that are stored as JSON, as `Name: value` lines or as a Midjourney job."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

LORA_TAG_PATTERN = re.compile(r"<(?:lora|lyco):([^:<>]+)[^<>]{0,200}>")
_MIDJOURNEY_JOB_PATTERN = re.compile(r"\bJob ID: [0-9a-f-]{36}\s*$")
_MIDJOURNEY_FLAG_PATTERN = re.compile(
    r"\s--(ar|aspect|v|version|niji|s|stylize|style|q|quality|c|chaos|seed|no|sref|cref|tile|weird|raw|profile)(?=\s|$)"
)
_SETTING_LINE_PATTERN = re.compile(r"^([A-Za-z][\w ]{0,40}): ?(.*)$", re.MULTILINE)
_SETTING_ALIASES = {
    "prompt": ("prompt", "positiveprompt"),
    "negative_prompt": ("negativeprompt",),
    "seed": ("seed",),
    "model": ("model", "modelname", "basemodel", "stablediffusionmodel", "usestablediffusionmodel"),
    "loras": ("loras", "lorapaths", "loramodel", "useloramodel"),
}
"""Each parameter's names in SwarmUI, Easy Diffusion, Fooocus, mflux and scripts, without case and separators."""


def parse_settings_text(text: str) -> dict[str, Any] | None:
    """Return the generation parameters in `text`, or None if it has none of the supported formats."""
    with suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(text), dict):
            nested_settings = settings.get("sui_image_params")
            return select_parameters(nested_settings if isinstance(nested_settings, dict) else settings)
    if (parameters := select_parameters(dict(_SETTING_LINE_PATTERN.findall(text)))) and "seed" in parameters:
        return parameters
    return parse_midjourney_job(text) if _MIDJOURNEY_FLAG_PATTERN.search(text) or is_midjourney_job(text) else None


def select_parameters(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the generation parameters among `settings`, or None if there is no prompt."""
    values = {re.sub(r"[\W_]", "", name.lower()): value for name, value in settings.items()}
    parameters = {
        name: values[alias] for name, aliases in _SETTING_ALIASES.items() for alias in aliases[::-1] if alias in values
    }
    loras = parameters.get("loras")
    parameters["loras"] = [name for name in (loras if isinstance(loras, list) else [loras]) if name != "None"]
    return parameters if isinstance(parameters.get("prompt"), str) else None


def is_midjourney_job(text: str) -> bool:
    return bool(_MIDJOURNEY_JOB_PATTERN.search(text))


def parse_midjourney_job(text: str) -> dict[str, Any]:
    """Return the generation parameters in `text`, as in `a cat --ar 3:2 --v 6.1 Job ID: ...`."""
    prompt, *flag_parts = _MIDJOURNEY_FLAG_PATTERN.split(_MIDJOURNEY_JOB_PATTERN.sub("", text))
    flags = {
        name: value.partition(" --")[0].strip() for name, value in zip(flag_parts[::2], flag_parts[1::2], strict=True)
    }
    version = flags.get("v") or flags.get("version")
    model = f"niji {flags['niji']}" if "niji" in flags else f"midjourney v{version}" if version else "midjourney"
    return {"prompt": prompt, "negative_prompt": flags.get("no"), "seed": flags.get("seed"), "model": model}
