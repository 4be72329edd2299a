"""A fine-tuning run's directory: its record, its adapters and the state for resuming."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from interp.workspace.atomic_files import write_bytes
from interp.workspace.paths import as_file_name
from interp.workspace.store import Store
from sae.errors import UserError

FINETUNE_RECORD_FILE = "finetune.json"
BASE_MODEL_FILE = "base_model.json"


class FinetuneRecord(BaseModel):
    """The contents of `finetune.json`."""

    model: str
    revision: str | None
    settings: dict[str, Any]
    """All settings that affect a training step. They are fixed for one run directory."""
    left_out: dict[str, str] = {}
    """The reason for skipping each image that could not be decoded, by image id."""
    runs: list[dict[str, Any]] = []
    """The start time, first step, device and library versions of each invocation."""


def get_finetune_directory(store: Store, name: str) -> Path:
    return store.root / "tuned" / as_file_name(name)


class FinetuneRunStore:
    """The files of one fine-tuning run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # In a subdirectory, because a loader could mistake another safetensors file for the adapter.
        self.state_path, self.latents_path = path / "resume" / "state.safetensors", path / "resume" / "latents.npy"
        self.losses_path = path / "losses.csv"

    def get_checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def has_started(self) -> bool:
        return (
            self.state_path.exists() or any(self.path.glob("checkpoint-*")) or any(self.path.glob("[!.]*.safetensors"))
        )

    def read_record(self) -> FinetuneRecord | None:
        """Return the record, or None for a new directory. Raise `UserError` if the directory has unrelated files."""
        if (self.path / FINETUNE_RECORD_FILE).is_file():
            try:
                return FinetuneRecord.model_validate_json((self.path / FINETUNE_RECORD_FILE).read_bytes())
            except ValidationError:
                raise UserError(
                    f"{self.path / FINETUNE_RECORD_FILE} is damaged. Restore it, or give -o a new directory."
                ) from None
        if self.path.is_file() or any(self.path.glob("[!.]*")):
            raise UserError(f"{self.path} holds files that `louvre finetune` did not make. Give -o a new directory.")
        return None

    def write_record(self, record: FinetuneRecord) -> None:
        write_bytes(self.path / FINETUNE_RECORD_FILE, record.model_dump_json(indent=1).encode())
