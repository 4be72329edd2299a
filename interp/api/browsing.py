"""Queries about one image or grouping for the dashboards and notebooks, and notebook displays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from interp.api.core import WorkspaceBase

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from PIL import Image

    from interp.corpus.sources.locations import Location
    from interp.display.notebook import Display
    from interp.profiles.grouping_profiles import Grouping
    from interp.results.reader import Reader
    from interp.styles.image_io import ImageInput
    from sae.heatmaps import HeatMaps


class EncodedImage(NamedTuple):
    embedding: np.ndarray
    codes: pd.DataFrame
    """`concept` and `activation`, strongest first."""


class BrowsingMixin(WorkspaceBase):
    def show(self, thing: Any, n: int = 12) -> Display:
        """Return a notebook display of `thing` with this workspace's images, and at most `n` items in each list.

        `thing` is one or more concept ids, a table with an `image_id` or a `concept` column, a dictionary, a style
        profile, a group profile, a comparison, or a mapping of captions to images.
        """
        from interp.display.notebook import build_display, get_dictionary_id

        # Concept ids are specific to a dictionary, so use the one that `thing` belongs to.
        dictionary_id = get_dictionary_id(thing) or self._dictionary
        workspace = WorkspaceBase(
            self.path,
            dictionary=dictionary_id,
            progress=self._progress,
            auto_refresh=self._auto_refresh,
            **self._settings,
        )
        if workspace._create_context().find_dictionary_store() and self._store.read_manifest().n_images:
            workspace._refresh_stage("index")
        return build_display(thing, workspace._create_context(), n)

    def show_taxonomy(self, n: int = 6) -> Display:
        """Return a notebook display of each category, its subcategory counts and its top `n` concepts."""
        from interp.display.notebook import build_taxonomy_display

        self._refresh_stage("index")
        return build_taxonomy_display(self._create_context(), n)

    def show_audit(self, *sections: str) -> Display:
        """Return a notebook display of the audit's findings, or of report `sections`. Refreshes the audit."""
        from interp.display.notebook import build_audit_display, validate_section_names

        validate_section_names(sections)
        self._refresh_catalogs()
        self._refresh_stage("audit")
        return build_audit_display(self._create_context(), sections)

    def groupings(self, reader: Reader | None = None) -> dict[str, list[str]]:
        """Return the groupings available besides the images' own groups, with the group names in each."""
        from interp.profiles.groupings import list_useful_groupings

        record_index = (reader or self.read()).record_index
        return list_useful_groupings(record_index.records, int(record_index.live_mask.sum()))

    def grouping(self, by: str, n_clusters: int | None = None, reader: Reader | None = None) -> Grouping:
        """Return members and profiles grouped `by` a catalog column, "folder", "top_folder" or "cluster".

        The index is refreshed first, unless `reader` fixes the state of the workspace to use.
        """
        from interp.profiles.grouping_profiles import build_grouping

        if reader is None:
            self._refresh_stage("index")
        return build_grouping(self._create_context(), reader or self.read(), by, n_clusters)

    def files_of(self, image_id: str, reader: Reader | None = None) -> list[Location]:
        """Return the local locations recorded for `image_id`. The files may since have been changed or deleted."""
        from interp.corpus.original_images import get_fast_locations

        return get_fast_locations(self._store, (reader or self.read()).record_index.get_image_records(image_id))

    def picture(self, image_id: str) -> Image.Image:
        """Return the image `image_id`: its source file if that is local and unchanged, or else its thumbnail."""
        from interp.corpus.original_images import open_original

        reader = self.read()
        return open_original(image_id, self.files_of(image_id, reader), reader.read_thumbnail(image_id))

    def encode_image(self, image: ImageInput) -> EncodedImage:
        """Return the embedding and codes of `image`, without adding it to the workspace."""
        import pandas as pd

        from interp.corpus.original_images import MIN_DECODED_SIDE
        from interp.styles.image_io import load_image
        from sae.encoders import embed_images

        context = self._create_context()
        embeddings = embed_images(context.encoder, [load_image(image, MIN_DECODED_SIDE)])
        codes = context.get_dictionary_store().dictionary.encode(embeddings, context.settings.device)
        table = pd.DataFrame({"concept": codes.indices.astype("int64"), "activation": codes.data})
        return EncodedImage(embeddings[0], table.sort_values("activation", ascending=False, ignore_index=True))

    def heat_maps(self, image: ImageInput, concepts: Sequence[int]) -> HeatMaps:
        """Return where `concepts` activate in `image`. `interp.figures.heat.overlay` draws one heat map."""
        from interp.corpus.original_images import MIN_DECODED_SIDE
        from interp.styles.image_io import load_image
        from sae.heatmaps import compute_heat_maps

        context = self._create_context()
        dictionary_store = context.get_dictionary_store()
        concept_ids = [dictionary_store.validate_concept_id(concept) for concept in concepts]
        return compute_heat_maps(
            context.encoder, dictionary_store.dictionary, load_image(image, MIN_DECODED_SIDE), concept_ids
        )
