"""Training, selecting, importing and exporting dictionaries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.progress import Outcome
from interp.workspace.bundles import Bundle
from sae.errors import UserError

if TYPE_CHECKING:
    from sae.dictionary import Dictionary


class DictionaryMixin(WorkspaceBase):
    def train(self, mixture: Mapping[str, float] | None = None, **recipe: Any) -> Outcome:
        """Train a dictionary. `recipe` takes the fields of `sae.training.recipe.Recipe`."""
        from interp.dictionaries.training import run_training

        self._refresh_catalogs()
        return run_training(self._create_context().with_flags(train=recipe, mixture=mixture or {}))

    def sweep(self, axes: Mapping[str, Sequence[Any]] | None = None, grid: str | None = None) -> Outcome:
        """Train a grid of dictionaries. A key of `axes` is a recipe field, or "weight.NAME" for the mixture.

        `grid` may be "paper".
        """
        from interp.dictionaries.sweep import run_sweep

        self._refresh_catalogs()
        return run_sweep(self._create_context(), axes or {}, grid)

    def dictionary(self) -> Dictionary:
        """Return the selected dictionary, by default the current one."""
        return self._create_context().get_dictionary_store().dictionary

    def dictionaries(self) -> list[dict[str, Any]]:
        """Return each dictionary's recipe and metrics, oldest first."""
        current_id = self._store.read_manifest().dictionary
        return [
            dictionary_store.get_summary() | {"current": dictionary_store.id == current_id}
            for dictionary_store in self._store.list_dictionaries()
        ]

    def use(self, dictionary: str) -> Outcome:
        """Make the dictionary with the id `dictionary` the current one."""
        dictionary_store = self._store.find_dictionary(dictionary)
        with self._store.update_manifest() as manifest:
            manifest.dictionary = dictionary_store.id
        return Outcome(
            "use",
            f"{dictionary_store.id} is now current. `louvre run` fills in what it lacks.",
            {"id": dictionary_store.id},
        )

    def agreement(self, first: str, second: str) -> dict[str, float]:
        """Return metrics of how closely the concepts of the dictionaries `first` and `second` (ids) match."""
        from sae.metrics import compute_agreement

        return compute_agreement(*(self._store.find_dictionary(name).dictionary for name in (first, second)))

    def import_dictionary(self, place: PathLike, *, space: str | None = None, **options: Any) -> Outcome:
        """Import a bundle, or another library's weights, from `place`: a directory, a file or a hub id.

        For foreign weights, `space` names the model whose embeddings they were trained on, which cannot be verified,
        and `options` are those of `sae.formats.reading.read_foreign`.
        """
        from interp.dictionaries import import_export
        from interp.pipeline.run import import_bundle_with_preset

        bundle = Bundle(Path(place).expanduser())
        if not bundle.exists():
            return import_export.import_foreign_dictionary(self._create_context(), str(place), space, **options)
        if passed_options := [
            name
            for name, option_value in options.items()
            if option_value or (name == "threshold" and option_value is not None)
        ]:
            raise UserError(
                f"{place} is a bundle, which is taken as it is. Leave out --{passed_options[0].replace('_', '-')}."
            )
        return import_bundle_with_preset(self._store, self._settings, self._progress, bundle)

    def export_dictionary(
        self, path: PathLike, format: str = "bundle", *, thumbnails: bool = False, force: bool = False
    ) -> Outcome:
        """Write the directory `path`: a "bundle" for other workspaces, or the weights in "saelens" `format`."""
        from interp.dictionaries import import_export

        output_directory = Path(path).expanduser().resolve()
        import_export.check_export_options(output_directory, format, thumbnails=thumbnails, force=force)
        if format == "bundle":
            self._refresh_stage("profile")
        return import_export.export_dictionary(
            self._create_context(), output_directory, format, thumbnails=thumbnails, force=force
        )
