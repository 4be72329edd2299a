"""Resolving groups, files, reference images and single concepts to one labelled style profile."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from interp.autointerp.label_resolution import LabelResolver
from interp.autointerp.label_table import build_label_table
from interp.autointerp.review import list_categories
from interp.corpus.directory_scan import to_printable_name
from interp.exemplars.importance import read_activation_scales
from interp.profiles import selectors
from interp.results.reader import Reader
from interp.runtime.context import Context
from interp.styles.groups import build_style_from_images, build_style_from_selection
from interp.styles.image_io import ImageInput
from interp.workspace.atomic_files import write_bytes
from interp.workspace.outputs import protect_outputs
from interp.workspace.paths import get_style_path, slugify_name
from sae.errors import UserError
from steering.styles import StyleProfile

Style = StyleProfile | str | Path | list[ImageInput]
"""A profile or its file; a group selector or the name of a saved style; or references: a file, directory or list."""


class StyleResolver:
    def __init__(self, context: Context, refresh_index: Callable[[], None]) -> None:
        """`refresh_index` updates the stored codes. It is called only if they are needed."""
        self._context, self._dictionary_store, self._refresh_index = (
            context,
            context.get_dictionary_store(),
            refresh_index,
        )
        self.used_references = False
        """Whether any profile so far was computed by Equation 2, and so depends on P and S."""

    @cached_property
    def _reader(self) -> Reader:
        self._refresh_index()
        return Reader(self._context)

    @cached_property
    def _selectable_tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The records that a name can select, and the profiles of the groups that only a bundle has."""
        return selectors.load_selectable_records(self._context, self._reader.images)

    @property
    def _records(self) -> pd.DataFrame:
        return self._selectable_tables[0]

    @cached_property
    def _labels(self) -> pd.DataFrame:
        return build_label_table(self._dictionary_store)

    def resolve_style(self, style: Style) -> StyleProfile:
        """Return the profile of `style`.

        A string is tried as a group's exact name, a path, a saved style, then a selector under `STYLE_PRECEDENCE`. A
        name of both a saved style and a group is ambiguous, and raises `UserError`.
        """
        if isinstance(style, StyleProfile):
            return style
        if isinstance(style, list):
            return self._build_from_references("references", style)
        if str(style).lower().endswith(".toml"):
            return StyleProfile.load(style)
        saved_path = get_style_path(self._dictionary_store, str(style))
        is_saved = isinstance(style, str) and bool(slugify_name(style)) and saved_path.exists()
        if is_saved and (homonymous_groups := selectors.find_equivalent_keys(self._records, str(style))):
            raise UserError(
                f"{style!r} is both a group and a saved style. Give {':'.join(homonymous_groups[0])!r}, or "
                f"{saved_path}."
            )
        if isinstance(style, str) and (selection := selectors.match_exact_name(self._records, style)):
            return self._build_from_group(selection)
        if isinstance(style, Path) or is_existing_path(style):
            path = Path(style).expanduser()
            return self._build_from_references(path.resolve().name if path.is_dir() else path.stem, [path])
        if is_saved:
            return StyleProfile.load(saved_path)
        try:
            selection = selectors.resolve_group(self._records, style, selectors.STYLE_PRECEDENCE)
        except selectors.UnknownGroupError as error:
            hint = (
                f"Did you mean {error.suggestion}?" if error.suggestion else "`louvre export images` lists the groups."
            )
            raise UserError(f"{style!r} is no group, saved style, file or directory. {hint}") from error
        return self._build_from_group(selection)

    def _build_from_group(self, selection: selectors.GroupSelection) -> StyleProfile:
        self.used_references = True
        return build_style_from_selection(self._context, self._reader, selection, self._selectable_tables[1])

    def _build_from_references(self, name: str, images: Sequence[ImageInput]) -> StyleProfile:
        from interp.styles.references import build_style_from_references

        self.used_references = True
        return build_style_from_references(self._context, to_printable_name(name), images)

    def build_from_images(self, name: str, image_ids: Sequence[str]) -> StyleProfile:
        self.used_references = True
        return build_style_from_images(self._context, self._reader, name, image_ids)

    def build_from_concept(self, concept: int) -> StyleProfile:
        """Return a profile with only `concept`, weighted by its maximum activation."""
        self._refresh_index()
        max_activation = float(
            read_activation_scales(self._dictionary_store)
            .set_index("concept")
            .max_activation[self._dictionary_store.validate_concept_id(concept)]
        )
        if not max_activation:
            raise UserError(f"Concept {concept} is active in no image, so it has no strength. Choose another.")
        empty_profile = StyleProfile(
            name=f"concept {concept}", dictionary=self._dictionary_store.id, origin="At its largest activation."
        )
        return empty_profile.with_weights({concept: max_activation})

    def apply_labels(self, profile: StyleProfile) -> StyleProfile:
        """Return `profile` with the current labels and categories. Raises if it belongs to another dictionary."""
        profile.check_dictionary(self._dictionary_store.id)
        rows = self._labels.iloc[[self._dictionary_store.validate_concept_id(concept) for concept in profile.weights]]
        concepts = tuple(
            concept_weight.model_copy(
                update={"name": row.label, "weak": bool(row.weak), "category": _as_optional_string(row.category)}
            )
            if _as_optional_string(row.label)
            else concept_weight
            for concept_weight, row in zip(profile.concepts, rows.itertuples(), strict=True)
        )
        return profile.model_copy(update={"concepts": concepts})

    def resolve_categories(self, names: Collection[str]) -> list[str]:
        """Return the category ids for `names`: ids, display names, or "aesthetic" for all aesthetic categories."""
        categories = list_categories(LabelResolver(self._dictionary_store))
        ids_by_name = {"aesthetic": [category.id for category in categories if category.aesthetic]}
        ids_by_name |= {
            _normalize_category_name(text): [category.id]
            for category in categories
            for text in (category.name, category.id)
        }
        if unknown_names := [name for name in names if not ids_by_name.get(_normalize_category_name(name))]:
            valid_ids = ", ".join(category.id for category in categories)
            raise UserError(
                f"There is no category {unknown_names[0]!r}. Choose from {valid_ids}, or aesthetic for all aesthetic "
                "categories."
            )
        return [key for name in names for key in ids_by_name[_normalize_category_name(name)]]

    def build_profile(
        self,
        styles: Sequence[Style | tuple[Style, float]],
        concepts: Mapping[int, float],
        only: Collection[str],
        without: Collection[str],
    ) -> StyleProfile:
        """Mix `styles`, filter them by the categories `only` and `without`, then add the single `concepts`."""
        if not styles and not concepts:
            raise UserError("No style was given. Name a group, a profile's file, reference images or a --concept.")
        included_categories, excluded_categories = self.resolve_categories(only), self.resolve_categories(without)
        weighted_styles = [style if isinstance(style, tuple) else (style, 1 / len(styles)) for style in styles]
        weighted_profiles = [
            (self.apply_labels(self.build_from_concept(concept)), weight) for concept, weight in concepts.items()
        ]
        if styles:
            mixed_profile = StyleProfile.mix(
                [(self.apply_labels(self.resolve_style(style)), weight) for style, weight in weighted_styles]
            )
            weighted_profiles.insert(0, (mixed_profile.filter_categories(included_categories, excluded_categories), 1))
            if (only or without) and (
                uncategorized_count := sum(concept_weight.category is None for concept_weight in mixed_profile.concepts)
            ):
                self._context.progress.say(
                    f"{uncategorized_count:,} of the {len(mixed_profile.concepts):,} concepts have no category, so "
                    f"they are {'dropped' if only else 'kept'}. `louvre label --like STYLE` gives them one."
                )
        elif only or without:
            raise UserError("--only and --without filter a style, and none was given. Name one, or leave them out.")
        profile = StyleProfile.mix(weighted_profiles)
        profile.check_has_weights()
        return profile


def is_existing_path(text: str) -> bool:
    try:
        return bool(text) and Path(text).expanduser().exists()
    except OSError, RuntimeError:  # The name is too long, or `~user` names no user.
        return False


def save_profile(profile: StyleProfile, path: Path, *, replace: bool, force: bool) -> None:
    """Write `profile` to `path`. `replace` overwrites an edited style profile, and `force` any file."""
    if path.suffix.lower() != ".toml" or path.is_dir():
        raise UserError(f"Cannot write a style profile to {path}. Give -o a file name ending in .toml.")
    if replace and path.is_file() and not force:
        # Matched by pattern, not parsed, so that a profile with a syntax error can be replaced.
        existing_bytes = path.read_bytes()
        if not re.search(rb"\bconcepts\b", existing_bytes) or not re.search(rb"\bdictionary\s*=", existing_bytes):
            raise UserError(f"{path} exists, and is no style profile. Give another name.")
    with protect_outputs([path], force=force or replace):
        write_bytes(path, profile.to_toml().encode())


def _normalize_category_name(name: str) -> str:
    return slugify_name(name).replace("color", "colour")


def _as_optional_string(cell_value: object) -> str | None:
    return cell_value if isinstance(cell_value, str) else None
