"""Editable style profiles: named concepts with weights, which can be filtered, mixed and saved as TOML.

This module does not import torch, so that a dashboard can use it.
"""

from __future__ import annotations

import tomllib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from sae.errors import UserError

if TYPE_CHECKING:
    from sae.dictionary import Dictionary

MAX_FILE_MB = 8
MAX_WEIGHT = 1e6

_PREAMBLE = """\
# A louvre style profile. Change a weight, or add or delete a line. A negative weight steers away from a concept.
# Only `concept` and `weight` steer. `presence` is the share of the references that show the concept, and `survival`
# how often it stays in the profile when they are resampled.
"""


class _FrozenStyleModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ConceptWeight(_FrozenStyleModel):
    """One concept of a style profile."""

    concept: int = Field(ge=0, strict=True)
    weight: float = Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT, strict=True)
    """In units of activation."""
    name: str | None = None
    weak: bool = False
    """Whether that name failed its test."""
    category: str | None = None
    presence: float | None = None
    """The fraction of the references in which it is active."""
    survival: float | None = None
    """The fraction of bootstrap resamples of the references in which it stays in the profile."""

    @property
    def caption(self) -> str:
        return f"#{self.concept} {self.name or ''}{' (weak label)' if self.weak else ''}".strip()


class StyleProfile(_FrozenStyleModel):
    """A style as weights on the concepts of one dictionary."""

    name: str = "style"
    dictionary: str
    """The id of the dictionary whose concepts these are."""
    origin: str = ""
    """The profile's provenance, in a sentence."""
    concepts: tuple[ConceptWeight, ...] = ()

    @field_validator("concepts")
    @classmethod
    def _check_unique_concepts(cls, concepts: tuple[ConceptWeight, ...]) -> tuple[ConceptWeight, ...]:
        if duplicates := [
            concept
            for concept, occurrence_count in Counter(concept_weight.concept for concept_weight in concepts).items()
            if occurrence_count > 1
        ]:
            raise ValueError(f"concept {duplicates[0]} is listed twice")
        return concepts

    @property
    def weights(self) -> dict[int, float]:
        return {concept_weight.concept: concept_weight.weight for concept_weight in self.concepts}

    def with_weights(self, weights: Mapping[int, float]) -> StyleProfile:
        """Return a copy with the concepts in `weights` changed or added. A weight of 0 removes a concept."""
        fields_by_concept = {concept_weight.concept: concept_weight.model_dump() for concept_weight in self.concepts}
        for concept, weight in weights.items():
            fields_by_concept[concept] = fields_by_concept.get(concept, {}) | {
                "concept": int(concept),
                "weight": float(weight),
            }
        return _validate_profile(
            self.model_dump()
            | {
                "concepts": [
                    concept_weight for concept_weight in fields_by_concept.values() if concept_weight["weight"]
                ]
            }
        )

    def filter_categories(self, only: Collection[str] = (), without: Collection[str] = ()) -> StyleProfile:
        """Return a copy with the concepts in the categories `only` (if any are given) and not in those of `without`.

        An unlabelled concept has no category, so `only` drops it and `without` keeps it.
        """
        included_categories, excluded_categories = ({name.casefold() for name in names} for names in (only, without))
        selected_items = [
            concept_weight
            for concept_weight in self.concepts
            if (category := (concept_weight.category or "").casefold()) not in excluded_categories
            and (not only or category in included_categories)
        ]
        if self.concepts and not selected_items:
            category_counts = Counter(concept_weight.category or "unlabelled" for concept_weight in self.concepts)
            error_hint = "Choose among those" + (
                ", or run `louvre label --like STYLE`." if category_counts["unlabelled"] else "."
            )
            category_list = ", ".join(
                f"{occurrence_count} {category}" for category, occurrence_count in category_counts.most_common()
            )
            raise UserError(f"That filter leaves no concept of {self.name}, which has {category_list}. {error_hint}")
        notes = [f"{word} {', '.join(names)}." for word, names in (("Only", only), ("Without", without)) if names]
        return self.model_copy(
            update={"concepts": tuple(selected_items), "origin": " ".join([self.origin, *notes]).strip()}
        )

    @staticmethod
    def mix(parts: Sequence[tuple[StyleProfile, float]]) -> StyleProfile:
        """Return the linear combination of `parts`, pairs of a profile and a coefficient.

        Residuals combine likewise.
        """
        if not parts:
            raise UserError("There is nothing to mix. Give at least one style.")
        first_profile = parts[0][0]
        if len(parts) == 1 and parts[0][1] == 1:
            return first_profile
        fields_by_concept: dict[int, dict[str, Any]] = {}
        for profile, coefficient in parts:
            profile.check_dictionary(first_profile.dictionary)
            for concept_weight in profile.concepts:
                # Presence and survival describe one set of references, and a mixture has several.
                zero_item = concept_weight.model_dump(exclude={"presence", "survival"}) | {"weight": 0.0}
                fields_by_concept.setdefault(concept_weight.concept, zero_item)["weight"] += (
                    float(coefficient) * concept_weight.weight
                )
        return _validate_profile(
            {
                "name": " + ".join(profile.name for profile, _ in parts),
                "dictionary": first_profile.dictionary,
                "origin": " + ".join(f"{coefficient:.3g} × {profile.name}" for profile, coefficient in parts) + ".",
                "concepts": sorted(
                    (concept_weight for concept_weight in fields_by_concept.values() if concept_weight["weight"]),
                    key=lambda entry: -abs(entry["weight"]),
                ),
            }
        )

    def check_dictionary(self, dictionary_id: str) -> None:
        """Raise `UserError` unless the profile belongs to the dictionary `dictionary_id`."""
        if self.dictionary != dictionary_id:
            raise UserError(
                f"The style {self.name} uses the concepts of dictionary {self.dictionary}, not {dictionary_id}. "
                f"Give --dictionary {self.dictionary}, or make the profile again from its references."
            )

    def check_has_weights(self) -> None:
        """Raise `UserError` unless some concept has a non-zero weight."""
        if not any(self.weights.values()):
            raise UserError(f"The style {self.name} has no concept with a weight. Add one, or change the shares.")

    def residual(self, dictionary: Dictionary, alpha: float = 1.0, clamp: np.ndarray | None = None) -> np.ndarray:
        """Return the vector to add to a raw embedding: `alpha` times the weights times the decoder rows, without bias.

        `clamp` is an image's codes (concepts,). If given, they are subtracted, so that each concept is set to `alpha`
        times its weight instead of increased by that.
        """
        self.check_dictionary(dictionary.id)
        self.check_has_weights()
        if (max_concept := max(self.weights)) >= dictionary.concept_count:
            raise UserError(f"There is no concept {max_concept}. They run from 0 to {dictionary.concept_count - 1}.")
        if not abs(alpha) <= MAX_WEIGHT:
            raise UserError(f"Cannot steer by an alpha of {alpha}. Give a number such as 0.5 or 2.")
        concepts = list(self.weights)
        changes = alpha * np.array(list(self.weights.values())) - (0 if clamp is None else clamp[concepts])
        return (changes @ dictionary.decoder[concepts]).astype(np.float32)

    def to_toml(self) -> str:
        """Return the profile as TOML, with one line per concept."""
        rows = (
            ", ".join(
                _format_toml_pair(key, field_value)
                for key, field_value in concept_weight.model_dump(exclude_defaults=True).items()
            )
            for concept_weight in self.concepts
        )
        header = tomli_w.dumps(self.model_dump(exclude={"concepts"}))
        return f"{_PREAMBLE}{header}concepts = [\n" + "".join(f"    {{ {row} }},\n" for row in rows) + "]\n"

    @staticmethod
    def from_toml(text: str | bytes, source: str = "The style profile") -> StyleProfile:
        """Parse and validate the TOML `text`. `source` names it in error messages."""
        try:
            fields = tomllib.loads(text.decode("utf-8-sig") if isinstance(text, bytes) else text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{source} is not valid TOML in UTF-8: {error}.") from error
        return _validate_profile(fields, source)

    @staticmethod
    def load(path: str | Path) -> StyleProfile:
        """Read the TOML profile at `path`, which may have at most `MAX_FILE_MB` megabytes."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise UserError(f"There is no style profile {path}. Write one with `louvre style GROUP -o FILE`.")
        if path.stat().st_size > MAX_FILE_MB * 10**6:
            raise UserError(f"{path} is over {MAX_FILE_MB} MB, so it is no style profile. Give another file.")
        return StyleProfile.from_toml(path.read_bytes(), str(path))


def _format_toml_pair(key: str, field_value: Any) -> str:
    digits = 6 if key == "weight" else 2
    return tomli_w.dumps(
        {key: float(f"{field_value:.{digits}g}") if isinstance(field_value, float) else field_value}
    ).rstrip("\n")


def _validate_profile(fields: Mapping[str, Any], source: str = "The style profile") -> StyleProfile:
    try:
        return StyleProfile.model_validate(fields)
    except ValidationError as error:
        # A misspelt key is also reported as a missing one, which would hide the cause.
        first_error = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        location = ", ".join(
            f"entry {location_key + 1}" if isinstance(location_key, int) else location_key
            for location_key in first_error["loc"]
        )
        cause = {"extra_forbidden": "there is no such key", "missing": "this key is missing"}.get(first_error["type"])
        cause = cause or first_error["msg"].removeprefix("Value error, ").replace("Input should", "this should")
        raise UserError(f"{source} has a mistake at {location}: {cause}.") from error
