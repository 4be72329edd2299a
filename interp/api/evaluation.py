"""Evaluating style transfer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from interp.api.core import PathLike, WorkspaceBase
from interp.evaluation.request import DEFAULT_JUDGE, EvaluationRequest
from interp.progress import Outcome
from interp.runtime.context import NO_IMAGES_MESSAGE
from interp.workspace.evaluations import DEFAULT_EVALUATION_NAME, FIGURES, TABLES, EvaluationStore
from interp.workspace.outputs import check_outputs, protect_outputs
from sae.errors import UserError


class EvaluationMixin(WorkspaceBase):
    def evaluate(
        self,
        output: PathLike | None = None,
        *,
        artists: Sequence[str] = (),
        n_artists: int | None = None,
        works: int | None = None,
        content: PathLike | None = None,
        n_content: int | None = None,
        size: int | None = None,
        seed: int | None = None,
        inputs_only: bool = False,
        against: Sequence[str] = (),
        methods: Mapping[str, PathLike] | None = None,
        ablate: bool = False,
        min_presence: float | None = None,
        strength: float | None = None,
        alpha: float | None = None,
        skip: Sequence[str] = (),
        judge: str = DEFAULT_JUDGE,
        vgg19: PathLike | None = None,
        vgg16: PathLike | None = None,
        clip: PathLike | None = None,
        force: bool = False,
    ) -> Outcome:
        """Stylise content images in artists' styles, and score them beside other dictionaries and `methods`.

        The parameters from `artists` to `seed` select the inputs, once for each `output` directory. The outcome's
        details hold the `tables`, and the reason for each metric that is `unavailable`.
        """
        from interp.evaluation.evaluate import run_evaluation
        from interp.evaluation.protocol import validate_design

        design = validate_design(
            artist=sorted(set(_as_sequence(artists))) or None,
            n_artists=n_artists,
            works=works,
            content=str(_resolve_path(content)) if content else None,
            n_content=n_content,
            size=size,
            seed=seed,
        )
        request = EvaluationRequest(
            against=_as_sequence(against),
            methods={name: _resolve_path(directory) for name, directory in (methods or {}).items()},
            ablate=ablate,
            alpha=alpha,
            skip=_as_sequence(skip),
            judge=judge,
            vgg19=_resolve_path(vgg19) if vgg19 else None,
            vgg16=_resolve_path(vgg16) if vgg16 else None,
            clip=_resolve_path(clip) if clip else None,
        )
        self._refresh_catalogs()
        context = self._create_context().with_flags(profile={"min_presence": min_presence, "strength": strength})
        if not context.has_images:
            raise UserError(f"{NO_IMAGES_MESSAGE} Add directories of images to a new workspace.")
        evaluation_store = EvaluationStore(_resolve_path(output) if output else self.path / DEFAULT_EVALUATION_NAME)
        result_paths = [
            evaluation_store.page_path,
            *map(evaluation_store.get_table_path, TABLES),
            *map(evaluation_store.get_figure_path, FIGURES),
        ]
        # `run_evaluation` rejects a non-empty directory without a protocol, even with `force`.
        if not inputs_only and evaluation_store.inputs.protocol_path.exists():
            check_outputs(result_paths, force=force)
        with protect_outputs(result_paths, force=force):
            return run_evaluation(context, evaluation_store.root, design, request, inputs_only=inputs_only)


def _resolve_path(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def _as_sequence(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
