"""The state shared by jobs and readers: the store, the resolved settings, the selected dictionary and the encoder."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from interp.progress import Progress
from interp.runtime.budget import Budget
from interp.settings import MODEL_SECTIONS, Overrides, Settings, apply_overrides, get_preset
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.store import SETTINGS_FILE, Store
from sae.errors import UserError
from sae.space import Resize, Space

if TYPE_CHECKING:
    from sae.encoders import Encoder

_TRANSIENT_SETTINGS = ("device", "ray", "decoder", "hosted", *MODEL_SECTIONS)


class Context:
    """Resolves settings from the preset, `louvre.toml` and `flags`, in that order, and caches loaded models."""

    def __init__(
        self,
        store: Store,
        flags: Overrides,
        dictionary_id: str | None,
        progress: Progress,
        budget: Budget | None = None,
        model_cache: dict[Hashable, Any] | None = None,
    ) -> None:
        self.budget, self._model_cache = budget or Budget(), {} if model_cache is None else model_cache
        self.store, self.progress, self.dictionary_id = store, progress, dictionary_id
        self._file_overrides, self._flags = store.read_overrides(), flags
        manifest = store.read_manifest() if store.exists() else None
        self._requested_preset = requested_preset = flags.get("preset") or self._file_overrides.get("preset")
        if manifest and requested_preset in (None, manifest.settings.preset):
            self._base_settings = manifest.settings
        else:
            self._base_settings = get_preset(requested_preset or "local")
            if manifest and manifest.space:
                raise UserError(
                    f"This workspace was created with the {manifest.settings.preset} preset. "
                    f"Give -w a new directory to use {requested_preset}."
                )
        if manifest and manifest.space and (encoder_spec := manifest.space.encoder()):
            self._base_settings = self._base_settings.model_copy(update={"encoder": encoder_spec})
        self.settings: Settings = apply_overrides(
            apply_overrides(self._base_settings, self._file_overrides, SETTINGS_FILE), flags
        )
        if manifest and manifest.space and self.settings.encoder.model != self._base_settings.encoder.model:
            # Only a copy of the same weights is valid here, so the stored layers and precision are kept.
            relocated_settings = self._base_settings.model_copy(
                update={"encoder": replace(self._base_settings.encoder, model=self.settings.encoder.model)}
            )
            self.settings = apply_overrides(
                apply_overrides(relocated_settings, self._file_overrides, SETTINGS_FILE), flags
            )

    def with_flags(self, **sections: Overrides) -> Context:
        """Return a context with the values in `sections` added to the flags. None values are ignored."""
        flags = dict(self._flags)
        for section, section_overrides in sections.items():
            flags[section] = {
                **flags.get(section, {}),
                **{
                    key: override_value
                    for key, override_value in section_overrides.items()
                    if override_value is not None
                },
            }
        return Context(self.store, flags, self.dictionary_id, self.progress, self.budget, self._model_cache)

    def get_or_load_model[T](self, key: Hashable, load: Callable[[], T]) -> T:
        """Return the model cached under `key`, calling `load` on a miss.

        The cache lives as long as the `Workspace` object, so `key` must identify the model uniquely.
        """
        if key not in self._model_cache:
            self._model_cache[key] = load()
        return self._model_cache[key]

    def has_override(self, section: str, *keys: str) -> bool:
        """Return whether a flag or `louvre.toml`, rather than the preset, sets any of `keys` in `section`."""
        return any(
            overrides.get(section, {}).get(key) is not None
            for overrides in (self._file_overrides, self._flags)
            for key in keys
        )

    @property
    def overrides_encoder(self) -> bool:
        return self.settings.encoder != self._base_settings.encoder

    @property
    def space(self) -> Space | None:
        """The workspace's embedding space, or None until the first image is embedded."""
        return self.store.read_manifest().space if self.store.exists() else None

    @property
    def has_images(self) -> bool:
        """False for a workspace of precomputed embeddings."""
        space = self.space
        return space is None or space.library is not None

    def prepare_workspace(self, *, synthetic: bool = False, resuming: bool = False) -> None:
        """Create the workspace if it does not exist.

        Until an image is embedded, each command resolves the preset again, so that one command's wrong flags do not
        persist. `resuming` keeps the stored settings. `synthetic` must match the workspace's own flag.
        """
        base_settings = self._base_settings if resuming else get_preset(self._requested_preset or "local")
        persisted_settings = apply_overrides(
            base_settings, {key: flag for key, flag in self._flags.items() if key not in _TRANSIENT_SETTINGS}
        )
        self.store.create(persisted_settings, synthetic=synthetic)
        with self.store.update_manifest() as manifest:
            if manifest.synthetic and not synthetic:
                raise UserError(
                    "This workspace contains the synthetic sample. Give -w another directory for your images."
                )
            if synthetic and not manifest.synthetic:
                raise UserError("This workspace is for your own images. Give -w another directory for the sample.")
            if manifest.space is None:
                manifest.settings = persisted_settings

    def find_dictionary_store(self) -> DictionaryStore | None:
        """Return the dictionary that `dictionary_id` (an id or prefix) selects, else the current one, else None."""
        if not self.dictionary_id:
            current_id = self.store.read_manifest().dictionary
            return self.store.get_dictionary_store(current_id) if current_id else None
        return self.store.find_dictionary(self.dictionary_id)

    def get_dictionary_store(self) -> DictionaryStore:
        """Return the result of `find_dictionary_store`, raising `UserError` if there is no dictionary."""
        dictionary_store = self.find_dictionary_store()
        if dictionary_store is None:
            raise UserError("This workspace has no dictionary yet. Run `louvre train`.")
        return dictionary_store

    def require_space(self, space: Space) -> None:
        """Raise `UserError` if the workspace has an embedding space other than `space`."""
        stored_space = self.space
        if stored_space and stored_space.id != space.id:
            raise _make_space_mismatch_error(
                stored_space, "other weights under the same name" if str(space) == str(stored_space) else str(space)
            )

    @cached_property
    def encoder(self) -> Encoder:
        """The image encoder, loaded on first use and validated against the stored embedding space."""
        from sae.encoders import PretrainedEncoder

        encoder_spec, stored_space = self.settings.encoder, self.space
        if stored_space and stored_space.library is None:
            raise UserError(
                f"This workspace contains precomputed embeddings ({stored_space}), so it has no encoder for images."
            )
        if (
            stored_space
            and stored_space.revision
            and encoder_spec.model != stored_space.model
            and not Path(encoder_spec.model).expanduser().is_dir()
        ):
            raise _make_space_mismatch_error(stored_space, encoder_spec.model)  # Fail before downloading the model.
        if stored_space and encoder_spec.precision == "auto":
            encoder_spec = replace(encoder_spec, precision=stored_space.precision)
        if stored_space and encoder_spec.resize == "auto":
            encoder_spec = replace(encoder_spec, resize=cast(Resize, stored_space.resize))
        device = self.settings.device
        encoder = self.get_or_load_model((encoder_spec, device), lambda: PretrainedEncoder(encoder_spec, device))
        self.require_space(encoder.space)
        if stored_space and stored_space.revision is None and stored_space.model != encoder.space.model:
            with self.store.update_manifest() as manifest:
                manifest.space = encoder.space  # The same space, with the current path of its weights.
        return encoder


def _make_space_mismatch_error(stored_space: Space, other_space: str) -> UserError:
    return UserError(
        f"This workspace contains embeddings of {stored_space}, not {other_space}. Give -w a new directory."
    )


NO_IMAGES_MESSAGE = "Ready-made embeddings have no pictures."
