"""Reading the prompt, seed and model that image generation software embeds in its files.

See docs/reference/catalog.md.
"""

import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import ExifTags, Image, PngImagePlugin
from sd_parsers.parsers import AUTOMATIC1111Parser, FooocusParser, InvokeAIParser, NovelAIParser

from interp.corpus.catalog import fill_missing_values
from interp.corpus.metadata.comfyui import parse_comfyui_graph
from interp.corpus.metadata.prompts import normalize_prompt, strip_lora_tags
from interp.corpus.metadata.settings_text import (
    LORA_TAG_PATTERN,
    is_midjourney_job,
    parse_midjourney_job,
    parse_settings_text,
    select_parameters,
)

GENERATION_PARAMETERS = ("prompt", "seed", "model", "negative_prompt", "loras")
MAX_TEXT_LENGTH = 32_000  # characters of a prompt, or of a web UI's settings
MAX_JSON_BYTES = 1_000_000
MAX_PNG_CHUNKS = 100_000
MAX_EXIF_OFFSET = 70_000  # bytes: a JPEG's EXIF block comes first and holds 64 KB at most
_JPEG_HEADER_BYTES = 2**20
_MAX_READ_BYTES = 2**28

# Not through ParserManager: it decodes a PNG's pixels, and gives one JPEG the cached text of another at the same id().
_PARSERS = (FooocusParser(), AUTOMATIC1111Parser(), InvokeAIParser(), NovelAIParser())
_METADATA_KEYS = {"parameters", "prompt", "invokeai_metadata", "sd-metadata", "Dream", "Comment", "Description"}
_WEIGHTS_SUFFIX_PATTERN = re.compile(r"\.(safetensors|sft|ckpt|pth?|bin|gguf)$", re.IGNORECASE)
_DEFAULT_OUTPUT_DIRECTORY_PATTERN = r"(?i)(^|/)(\d{4}-\d\d-\d\d|outputs?|images|(txt|img)2img(-images|-grids)?)$"
"""Default output directories, whose names do not identify the generator."""


def parse_generation_parameters(image_bytes: bytes) -> str | None:
    """Return the `GENERATION_PARAMETERS` found in `image_bytes` as a JSON object, or None if it has no such
    metadata.
    """
    # The metadata is untrusted and optional, so no parsing error may fail the `add` job.
    with suppress(Exception):
        texts = _read_png_text_chunks(image_bytes) if image_bytes[:4] == b"\x89PNG" else _read_exif_texts(image_bytes)
        if not _METADATA_KEYS.isdisjoint(texts) and (parameters := _parse_metadata(texts)) is not None:
            return json.dumps(_normalize_parameters(parameters))
    return None


def parse_sidecar_parameters(text: str) -> str | None:
    """Return the `GENERATION_PARAMETERS` in the sidecar `text` as a JSON object, or None if it has no settings."""
    with suppress(Exception):
        if parameters := _parse_metadata({"parameters": text}):
            return json.dumps(_normalize_parameters(parameters))
    return None


def read_generation_parameters(path: Path) -> str | None:
    """Apply `parse_generation_parameters` to the file at `path`, reading only the header of a JPEG."""
    with suppress(OSError), path.open("rb") as file:
        return parse_generation_parameters(
            file.read(_JPEG_HEADER_BYTES if file.peek(2)[:2] == b"\xff\xd8" else _MAX_READ_BYTES)
        )
    return None


def _read_png_text_chunks(image_bytes: bytes) -> dict[str, str]:
    """Return the text chunks of `image_bytes`.

    `Image.open` misses those after the pixels, and `Image.text` decodes the pixels.
    """
    file = io.BytesIO(image_bytes)
    file.seek(8)
    stream = PngImagePlugin.PngStream(file)
    for _ in range(MAX_PNG_CHUNKS):
        if file.tell() + 12 > len(image_bytes):
            break
        chunk_type, start, length = stream.read()
        if chunk_type == b"IEND":
            break
        if chunk_type in (b"tEXt", b"iTXt", b"zTXt") and length <= MAX_JSON_BYTES:
            with suppress(ValueError):  # The chunk decompresses beyond Pillow's limit.
                stream.call(chunk_type, start, length)
        if stream.text_memory > 4 * MAX_JSON_BYTES:
            break
        file.seek(start + length + 4)
    return {key: str(text) for key, text in stream.im_text.items()}


def _read_exif_texts(image_bytes: bytes) -> dict[str, str]:
    if image_bytes[8:16] == b"WEBPVP8X":
        may_have_metadata = bool(image_bytes[20] & 8)  # The EXIF flag; the chunk itself comes last.
    else:
        may_have_metadata = any(
            image_bytes.find(marker, 0, MAX_EXIF_OFFSET) >= 0
            for marker in (b"UNICODE\0", b"Steps: ", b"rompt:{", b'"prompt":')
        )
    if not may_have_metadata:
        return {}
    with Image.open(io.BytesIO(image_bytes), formats=["JPEG", "WEBP", "AVIF"]) as image:
        exif = image.getexif()
        comment = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    graphs = [text[7:] for text in exif.values() if isinstance(text, str) and text[:8].lower() == "prompt:{"]
    texts = {"prompt": graphs[0]} if graphs else {}
    if isinstance(comment, bytes):
        comment = _decode_comment(comment)
    return (texts | {"parameters": comment}) if comment else texts


def _decode_comment(comment: bytes) -> str:
    body = comment[8:] if comment.startswith((b"UNICODE", b"ASCII", bytes(8))) else comment
    # Programs differ on the byte order, and each writes mostly ASCII.
    even_null_count, odd_null_count = body[0::2].count(0), body[1::2].count(0)
    is_utf16 = comment.startswith(b"UNICODE") and even_null_count + odd_null_count > 1
    return body.decode(
        ("utf-16-be" if even_null_count > odd_null_count else "utf-16-le") if is_utf16 else "utf-8", "replace"
    ).strip("\0\ufeff")


def _parse_metadata(texts: dict[str, str]) -> dict[str, Any] | None:
    bounded_texts = {key: text for key, text in texts.items() if len(text) <= MAX_TEXT_LENGTH}
    with suppress(Exception):
        bounded_texts["invokeai_metadata"] = _convert_to_invokeai_3(texts["invokeai_metadata"])
    for parser in _PARSERS:
        with suppress(Exception):  # Try the next parser.
            prompt_info = parser.parse(bounded_texts)
            sampler = prompt_info.samplers[0]
            return {
                "prompt": ", ".join(prompt.value for prompt in sampler.prompts),
                "negative_prompt": ", ".join(prompt.value for prompt in sampler.negative_prompts),
                "seed": sampler.parameters.get("seed"),
                "model": sampler.model and (sampler.model.name or sampler.model.hash),
                "loras": _extract_lora_names(prompt_info.metadata.get("loras")),
            }
    if is_midjourney_job(description := bounded_texts.get("Description", "")):
        return parse_midjourney_job(description)
    if parameters := parse_settings_text(bounded_texts.get("parameters", "")):
        return parameters
    if "seed" in texts and not texts.get("prompt", "{").startswith("{"):  # One PNG text chunk per setting.
        return select_parameters(bounded_texts)
    return parse_comfyui_graph(json.loads(texts["prompt"])) if "prompt" in texts else None


def _convert_to_invokeai_3(text: str) -> str:
    """Convert `text` to the version that sd-parsers supports.

    Later ones renamed `model_name`, and omit Flux's scheduler.
    """
    metadata = json.loads(text)
    if "name" in (model := metadata.get("model") or {}):
        model["model_name"] = model["name"]
    return json.dumps(({"scheduler": "unknown"} if "positive_prompt" in metadata else {}) | metadata)


def _extract_lora_names(loras: Any) -> list[Any]:
    """Return the names in `loras`. Fooocus lists `[name, weight, hash]`, and InvokeAI a dictionary per model."""
    names = []
    for lora in loras if isinstance(loras, list) else []:
        model = (lora.get("model") or lora.get("lora") or {}) if isinstance(lora, dict) else {"name": lora[0]}
        names.append(model.get("name") or model.get("model_name"))
    return names


def _normalize_parameters(parameters: dict[str, Any]) -> dict[str, str]:
    prompt, seed = _sanitize_text(parameters.get("prompt")), str(parameters.get("seed"))
    loras = {
        _normalize_weights_name(name) for name in [*parameters.get("loras", []), *LORA_TAG_PATTERN.findall(prompt)]
    } - {""}
    normalized_parameters = {
        "prompt": strip_lora_tags(prompt),
        "seed": seed if re.fullmatch("[0-9]{1,20}", seed) else "",
        "model": _normalize_weights_name(parameters.get("model")),
        "negative_prompt": _sanitize_text(parameters.get("negative_prompt")),
        "loras": " + ".join(sorted(loras)),
    }
    return {parameter_name: text for parameter_name, text in normalized_parameters.items() if text}


def _sanitize_text(raw_value: Any) -> str:
    if not isinstance(raw_value, str) or len(raw_value) > MAX_TEXT_LENGTH:
        return ""
    return normalize_prompt(re.sub("[\0-\x1f\x7f\ud800-\udfff]", " ", raw_value))


def _normalize_weights_name(raw_value: Any) -> str:
    """Strip the directory and extension from `raw_value`, since programs differ in whether they include them."""
    name = _sanitize_text(raw_value).replace("\\", "/").rpartition("/")[2]
    return _WEIGHTS_SUFFIX_PATTERN.sub("", name)[:200]


def fill_from_generation_parameters(records: pd.DataFrame, root: str, *, kind: str | None, group: bool) -> pd.DataFrame:
    """Fill null cells of `records` from their `generation` column, which holds JSON parameters.

    `kind` is the source's kind. If `group` is true, model names may become groups.
    """
    if "generation" not in records:
        return records
    generated_records = records[
        records["generation"].notna() & records["kind"].fillna(kind or "generated").eq("generated")
    ]
    if generated_records.empty:
        return records
    parameters = pd.DataFrame(
        map(json.loads, generated_records["generation"]),
        index=generated_records.index,
        columns=list(GENERATION_PARAMETERS),
        dtype="str",
    )
    if not kind:
        parameters["kind"] = "generated"
    if group:
        # A user-named directory with a single model remains a group: two such directories may differ in a setting.
        directories = (f"{root}/" + generated_records["path"]).str.replace(r"/[^/]*$", "", regex=True)
        use_model_name = directories.str.count(_DEFAULT_OUTPUT_DIRECTORY_PATTERN).gt(0) | parameters["model"].groupby(
            directories
        ).transform("nunique").gt(1)
        parameters["group"] = (parameters["model"] + (" + " + parameters["loras"]).fillna("")).where(use_model_name)
    return fill_missing_values(records, parameters)
