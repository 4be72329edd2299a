"""Prototypes, style profiles and style transfer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from interp.api.core import PathLike, WorkspaceBase
from interp.pipeline.stages import DEFAULT_TOP
from interp.progress import Outcome
from interp.text import format_count
from sae.errors import UserError

if TYPE_CHECKING:
    from PIL import Image

    from interp.exemplars.importance import TopConcepts
    from interp.styles.image_io import ImageInput
    from interp.styles.resolution import Style
    from steering.styles import StyleProfile

DEFAULT_STYLIZE_SIZE, PREVIEW_SIZE = 512, 256
"""The longer side of a stylised image and of a preview, in pixels."""
_KANDINSKY_STRENGTHS = (0.0, 0.5, 1.0, 2.0, 3.5)
"""Multiples of a concept's maximum activation: zero, then the paper's range."""
_SPHERE_INVERSION_STRENGTHS = (0.0, 0.1, 0.2, 0.3, 0.5, 1.0)
"""Inversion covers the whole sphere at strength 1, and higher strengths give visually identical images."""
_PHOTO_INVERSION_STRENGTHS = (0.0, 0.1, 0.5, 1.5, 3.5)
"""On a photograph, the inversion target scales with the strength's square root, so these steps are visually even."""
_MAX_SWEEP_LENGTH = 24


class SteeringMixin(WorkspaceBase):
    def render(self, top: TopConcepts = DEFAULT_TOP, *, redo: bool = False) -> Outcome:
        """Render a prototype for each of the `top` concepts that lacks one, or for all of them with `redo`."""
        from interp.prototypes import render_top_prototypes

        return render_top_prototypes(self._prepare_image_context(), top, redo=redo)

    def style_profile(
        self,
        *styles: Style | tuple[Style, float],
        image_ids: Sequence[str] | None = None,
        concepts: Mapping[int, float] | None = None,
        only: Collection[str] = (),
        without: Collection[str] = (),
        min_presence: float | None = None,
        strength: float | None = None,
        name: str | None = None,
    ) -> StyleProfile:
        """Return the style profile of Equation 2, with each concept's label and its survival under resampling.

        Each of `styles` is a group's or a movement's name, a profile or its file, or references (a file, a directory or
        a list of images); only references load a model. `image_ids` are references stored in the workspace. Several
        styles are mixed with equal weights, or with those passed as (style, weight). `only` and `without` filter them
        by category, and `concepts` adds single concepts, each as a multiple of its maximum activation.
        """
        from interp.styles.resolution import StyleResolver

        context = self._create_context().with_flags(profile={"min_presence": min_presence, "strength": strength})
        builder = StyleResolver(context, self._refresh_index_if_nonempty)
        if image_ids is not None:
            styles = (*styles, builder.build_from_images(name or "references", image_ids))
        only, without = ([names] if isinstance(names, str) else names for names in (only, without))
        profile = builder.build_profile(styles, concepts or {}, only, without)
        if (min_presence, strength) != (None, None) and not builder.used_references:
            raise UserError(
                "--min-presence and --strength make a profile from references, and would change nothing here. "
                "Leave them out: --alpha, or a share as in NAME=2, strengthens a finished profile."
            )
        return profile.model_copy(update={"name": name}) if name else profile

    def _refresh_index_if_nonempty(self) -> None:
        """Refresh the index if there are images. A workspace with only a bundle still has the bundle's styles."""
        if self._store.read_manifest().n_images:
            self._refresh_stage("index")

    def save_style(
        self, style: StyleProfile, path: PathLike | None = None, *, replace: bool = False, force: bool = False
    ) -> Path:
        """Write `style` to `path`, by default into the workspace, where it can then be resolved by name.

        `replace` overwrites an edited profile or one in the workspace, and `force` any file.
        """
        from interp.styles.resolution import save_profile
        from interp.workspace.paths import get_style_path

        if path is None:
            dictionary_store = self._create_context().get_dictionary_store()
            style.check_dictionary(dictionary_store.id)
            path = get_style_path(dictionary_store, style.name)
            if not (replace or force) and path.is_file() and path.read_bytes() != style.to_toml().encode():
                raise UserError(f"{path} exists. Give another name, or --redo to replace it.")
        save_profile(style, Path(path).expanduser(), replace=replace, force=force)
        return Path(path).expanduser()

    def saved_styles(self) -> list[Path]:
        """Return the paths of the style profiles saved in the workspace for this dictionary."""
        from interp.workspace.paths import list_saved_styles

        return list_saved_styles(self._create_context().get_dictionary_store())

    def steer(
        self,
        image: ImageInput,
        style: Style,
        alpha: float | None = None,
        *,
        size: int = DEFAULT_STYLIZE_SIZE,
        clamp: bool = False,
    ) -> Image.Image:
        """Return `image` in `style`, upright, with its aspect ratio and a longer side of `size` pixels.

        `alpha` multiplies the style's residual; by default it is the decoder's. With `clamp` the style's concepts are
        set to their values, not increased by them. The models stay loaded for the lifetime of this object.
        """
        from interp.styles.transfer import SteeringConfig, steer_with_configs

        return steer_with_configs(
            self._create_context(), image, [SteeringConfig(self.style_profile(style), alpha, size, clamp)]
        )[0]

    def stylize(
        self,
        source: PathLike,
        style: Style,
        output: PathLike | None = None,
        alpha: float | None = None,
        *,
        size: int = DEFAULT_STYLIZE_SIZE,
        clamp: bool = False,
        redo: bool = False,
        force: bool = False,
    ) -> Outcome:
        """Apply `steer` to the file or directory `source`, and write to `output`. Finished images are skipped."""
        from interp.styles.transfer import SteeringConfig, stylize_files

        context, request = self._create_context(), SteeringConfig(self.style_profile(style), alpha, size, clamp)
        return stylize_files(
            context,
            Path(source).expanduser(),
            Path(output).expanduser() if output else None,
            request,
            redo=redo,
            force=force,
        )

    def strength_sweep(
        self,
        concept: int,
        alphas: Sequence[float] | None = None,
        *,
        image: ImageInput | None = None,
        size: int = PREVIEW_SIZE,
    ) -> dict[float, Image.Image]:
        """Return the sphere, or `image` at `size`, steered by each of `alphas` times the maximum activation of
        `concept`.
        """
        from interp.styles.transfer import SteeringConfig, render_sphere_sweep, steer_with_configs

        alphas = self._resolve_strengths(alphas, on_sphere=image is None)
        context, style = self._create_context(), self.style_profile(concepts={concept: 1})
        if image is None:
            return dict(zip(alphas, render_sphere_sweep(context, style, alphas), strict=True))
        return dict(
            zip(
                alphas,
                steer_with_configs(context, image, [SteeringConfig(style, alpha, size) for alpha in alphas]),
                strict=True,
            )
        )

    def _resolve_strengths(self, alphas: Sequence[float] | None, *, on_sphere: bool) -> Sequence[float]:
        if alphas is None:
            if self._create_context().settings.decoder != "inversion":
                return _KANDINSKY_STRENGTHS
            return _SPHERE_INVERSION_STRENGTHS if on_sphere else _PHOTO_INVERSION_STRENGTHS
        if not 0 < len(alphas) <= _MAX_SWEEP_LENGTH or len(set(alphas)) < len(alphas):
            raise UserError(f"A sweep takes 1 to {_MAX_SWEEP_LENGTH} different strengths. Give --alphas such as 0,1,2.")
        return [float(alpha) for alpha in alphas]

    def contact_sheet(
        self,
        concepts: Sequence[int],
        output: PathLike | None = None,
        alphas: Sequence[float] | None = None,
        *,
        image: PathLike | None = None,
        size: int = PREVIEW_SIZE,
        redo: bool = False,
        force: bool = False,
    ) -> Outcome:
        """Write the strength sweeps of `concepts` to `output` as one image."""
        from interp.corpus.directory_scan import identify_file
        from interp.styles.contact_sheets import render_contact_sheet
        from interp.styles.image_io import is_up_to_date, validate_output_path, write_image
        from interp.workspace.atomic_files import hash_values

        if not 0 < len(concepts) <= _MAX_SWEEP_LENGTH:
            raise UserError(f"A contact sheet takes 1 to {_MAX_SWEEP_LENGTH} concepts, not {len(concepts)}.")
        alphas = self._resolve_strengths(alphas, on_sphere=image is None)
        path = Path(output or f"strengths-{'-'.join(map(str, concepts))}.png").expanduser()
        validate_output_path(self._store, path)
        source = Path(image).expanduser() if image else None
        if source and path.exists() and source.exists() and path.samefile(source):
            raise UserError(f"{path} is an input, and those are never replaced. Give -o another path.")
        styles = [self.style_profile(concepts={concept: 1}) for concept in concepts]
        render_parameters = (
            self._create_context().settings.decoder,
            list(alphas),
            size,
            source and identify_file(source),
        )
        request_hash = hash_values([style.model_dump() for style in styles], render_parameters)
        if not is_up_to_date(path, request_hash, redo=redo, force=force):
            sweeps = (self.strength_sweep(concept, alphas, image=source, size=size) for concept in concepts)
            rows = [
                (style.concepts[0].caption, list(sweep.values())) for style, sweep in zip(styles, sweeps, strict=True)
            ]
            write_image(path, render_contact_sheet(rows, alphas), request_hash, force=force)
        message = f"{format_count(len(concepts), 'concept')} at {format_count(len(alphas), 'strength')}: {path}"
        return Outcome("strengths", message, {"path": str(path), "concepts": list(concepts), "alphas": list(alphas)})
