"""The three presets, and how `louvre.toml` and flags override them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from sae.errors import UserError
from sae.space import CENTRE_CROP, EncoderSpec
from sae.training.recipe import PAPER, Recipe
from steering.paper_results import KANDINSKY_ENCODER

Overrides = Mapping[str, Any]
MODEL_SECTIONS = ("label", "score", "taxonomy")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


HOSTED_PROVIDERS = ("gemini", "openai")
DEFAULT_GEMINI_MODEL = "gemini-3.5-flash-lite"
DEFAULT_LOCAL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_Dollars = Annotated[float, Field(ge=0)]


class ModelSettings(_Section):
    """The model that does one job. An empty `model` means the provider's default."""

    default_models: ClassVar[dict[str, str]] = {"local": DEFAULT_LOCAL_VLM, "gemini": DEFAULT_GEMINI_MODEL}

    provider: str
    model: str = ""
    base_url: str | None = None
    price: tuple[_Dollars, _Dollars] | None = None
    """US dollars per million input tokens, and per million output tokens."""

    @model_validator(mode="before")
    @classmethod
    def _apply_default_model(cls, raw_settings: Any) -> Any:
        if not isinstance(raw_settings, Mapping):
            return raw_settings
        provider = str(raw_settings.get("provider", cls.model_fields["provider"].default)).lower()
        model = raw_settings.get("model") or cls.default_models.get(provider, "")
        if provider == "gemini" and isinstance(model, str):
            model = model.removeprefix("models/")  # Two spellings would be billed as two sets of requests.
        return {**raw_settings, "provider": provider, "model": model}

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if {"@", "?", "#"} & {*url}:  # Servers echo the URL in their errors, which are stored.
            raise ValueError("it cannot hold a password or a query; put the key in GEMINI_API_KEY or OPENAI_API_KEY")
        url_parts = urlsplit(url)
        if (
            url_parts.scheme not in ("http", "https")
            or not url_parts.hostname
            or url_parts.port == 0
            or url.split() != [url]
        ):
            raise ValueError("it takes an address such as http://localhost:8000/v1")
        return url

    @model_validator(mode="after")
    def _validate_provider_options(self) -> Self:
        if self.provider == "openai" and not self.model:
            raise ValueError("the openai provider needs --model, as the server names it")
        if self.base_url and not self.is_hosted:
            raise ValueError(f"--base-url is for --provider openai or gemini, not {self.provider}")
        return self

    @property
    def is_hosted(self) -> bool:
        return self.provider in HOSTED_PROVIDERS

    @property
    def source(self) -> str:
        return f"{self.provider}:{self.model}"


class LabelSettings(ModelSettings):
    provider: Literal["local", "clip", "gemini", "openai"] = "local"
    prompt: str | None = None
    """A text file that replaces a hosted labeller's instructions."""
    batch: bool = False
    """Use Gemini's Batch API."""

    @model_validator(mode="after")
    def _validate_label_options(self) -> Self:
        if self.batch and self.provider != "gemini":
            raise ValueError("--batch is for --provider gemini")
        if self.prompt and not self.is_hosted:
            raise ValueError("--prompt is for --provider gemini or openai")
        return self


class ScoreSettings(ModelSettings):
    provider: Literal["local", "gemini", "openai"] = "local"


class TaxonomySettings(ModelSettings):
    default_models: ClassVar[dict[str, str]] = {
        "local": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "gemini": DEFAULT_GEMINI_MODEL,
    }

    provider: Literal["lexicon", "local", "gemini", "openai"] = "lexicon"
    start: Literal["labels", "paper"] = "labels"
    """Whether the categories come from the labels, or are the paper's seven."""
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder whose clusters a local model names."""


def _is_unset(value: object) -> bool:
    return value is None


class HostedSettings(_Section):
    budget: _Dollars | None = None
    """The workspace's spending limit in US dollars, over all commands and dictionaries."""
    concurrency: int = Field(default=8, ge=1, le=512)
    """The maximum number of concurrent requests."""
    requests_per_minute: float | None = Field(default=None, gt=0)
    timeout: float = Field(default=120, gt=0, le=86_400)
    """Seconds to wait for one reply."""
    max_tokens: int = Field(default=2048, ge=16)
    """The maximum number of output tokens for one image, including reasoning tokens."""
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = Field(default=None, exclude_if=_is_unset)
    """None means "none" on a self-hosted server, and the model's default elsewhere."""
    context_tokens: int | None = Field(default=None, ge=4096, exclude_if=_is_unset)
    """The context length that taxonomy requests must fit. None means 4,096 on a self-hosted server, else no limit."""


class ProfileSettings(_Section):
    min_presence: float = Field(default=0.6, ge=0, le=1)
    """P of the paper's Equation 2."""
    strength: float = Field(default=5.0, gt=0)
    """S of the paper's Equation 2."""


class Settings(_Section):
    preset: str
    device: str = "auto"
    ray: str | None = None
    """Where shards are embedded, encoded and rendered: "local" for a Ray on this machine, or a cluster's address."""
    decoder: Literal["inversion", "kandinsky", "kandinsky-img2img"] = "inversion"
    encoder: EncoderSpec
    train: Recipe = Recipe()
    mixture: dict[str, Annotated[float, Field(ge=0)]] = {}
    """The sampling weight in training of the images of a kind or a source. All others have weight 1."""
    label: LabelSettings = LabelSettings()
    score: ScoreSettings = ScoreSettings()
    taxonomy: TaxonomySettings = TaxonomySettings()
    hosted: HostedSettings = HostedSettings()
    profile: ProfileSettings = ProfileSettings()


PRESETS = {
    "local": Settings(
        preset="local", encoder=EncoderSpec("facebook/dinov2-small", layers=(2, 4, 5, 7), resize=CENTRE_CROP)
    ),
    "clip": Settings(preset="clip", encoder=EncoderSpec("laion/CLIP-ViT-B-32-laion2B-s34B-b79K", "open_clip")),
    "paper": Settings(
        preset="paper",
        decoder="kandinsky",
        encoder=EncoderSpec(
            KANDINSKY_ENCODER,
            subfolder="image_encoder",
            revision="9fc51ad5732afc5d031724219d22e6c42179c5a8",
            resize=CENTRE_CROP,
        ),
        train=PAPER,
        label=LabelSettings(provider="gemini"),
        taxonomy=TaxonomySettings(provider="gemini"),
    ),
}


def get_preset(name: str) -> Settings:
    """Return the settings of the preset `name`, or raise `UserError` if there is none."""
    if not isinstance(name, str) or name not in PRESETS:
        raise UserError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]


def apply_overrides(settings: Settings, overrides: Overrides, origin: str = "the options") -> Settings:
    """Return `settings` with `overrides` merged in, section by section. A value of None overrides nothing.

    `origin` names the source of `overrides` in the `UserError` for an invalid key or value.
    """
    merged_values = settings.model_dump()
    for key, override_value in overrides.items():
        if isinstance(override_value, Mapping) and isinstance(merged_values.get(key), dict):
            section_overrides = {
                name: setting_value for name, setting_value in override_value.items() if setting_value is not None
            }
            # Layers belong to one model, a price to one model on one server, and a model to one provider.
            changed_keys = {
                name for name in section_overrides if section_overrides[name] != merged_values[key].get(name)
            }
            server_changed = "base_url" in changed_keys and merged_values[key].get("base_url")
            if key in MODEL_SECTIONS and ("model" in changed_keys or server_changed):
                merged_values[key]["price"] = None
            if (key == "encoder" and "model" in changed_keys) or (key in MODEL_SECTIONS and "provider" in changed_keys):
                merged_values[key] = {
                    name: setting_value
                    for name, setting_value in merged_values[key].items()
                    if name in ("start", "embedder")
                }
            merged_values[key] |= section_overrides
        elif override_value is not None:
            merged_values[key] = override_value
    try:
        return Settings.model_validate(merged_values)
    except ValidationError as error:
        first_error = error.errors()[0]
        is_unknown_key = first_error["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = (
            "there is no such setting"
            if is_unknown_key
            else first_error["msg"].removeprefix("Value error, ").rstrip(".")
        )
        raise UserError(f"{'.'.join(map(str, first_error['loc']))} in {origin}: {cause}.") from error
