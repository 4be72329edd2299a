"""`status --verify`: finding every corrupt file, and how to repair it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from interp.pipeline.integrity import FileProblems, IntegrityCheck
from interp.progress import Progress
from interp.text import format_count
from interp.workspace.checksums import CHECKSUM_LOG_FILE
from interp.workspace.cleanup import list_hidden_files, list_marked_files
from interp.workspace.errors import get_marker_path, ignore_corruption_markers, mark_file_corrupt
from interp.workspace.inventory import InventoryItem
from interp.workspace.store import Store

_RESTORE_HINT = "Restore it from a copy"
_AUTOMATIC_FIXES = {
    "embeddings": "takes them from the shard's index, or else from the source",
    "rows": "makes this shard again from the source",
    "thumbnails": "makes them again from the source",
    "index": "makes it again from the shard",
    "codes": "encodes the shard again",
    "records": "lists the source again",
    "description": "writes one without the recipe and measures",
    "prototype": "draws it again",
    "prototype table": "draws the prototypes again",
    "control": "sets it aside until the next rendering",
    "history": "sets it aside, since it cannot be regenerated",
    "cache": "deletes it",
    **dict.fromkeys(("index table", "profile table", "audit table"), "computes it again"),
}
_MANUAL_FIXES = {
    "weights": f"{_RESTORE_HINT}, import the dictionary's bundle, or repeat the `louvre train` that created it.",
    "database": (
        f"{_RESTORE_HINT}. Without one, `sqlite3 FILE .recover` saves what is left, and deleting it starts afresh."
    ),
    "bundled table": "Import the dictionary's bundle again.",
    "other": f"{_RESTORE_HINT}, or delete it.",
}


@dataclass(frozen=True)
class Damage:
    path: str
    """Relative to the workspace."""
    kind: str
    problem: str
    fix: str
    repairable: bool
    """Whether `louvre run` repairs it."""

    def __str__(self) -> str:
        return f"{self.path} is {self.problem}. {self.fix}"


@dataclass(frozen=True)
class Verification:
    damage: list[Damage]
    files: int
    bytes: int
    without_checksum: int
    """Files that could be checked only for their structure and against each other."""
    summary: str

    @property
    def sound(self) -> bool:
        return not self.damage

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {damage}" for damage in self.damage)])


def describe_damage(store: Store, inventory_item: InventoryItem, problem: str) -> Damage:
    """Return the `problem` of `inventory_item` with its fix."""
    automatic_fix = _AUTOMATIC_FIXES.get(inventory_item.kind)
    if problem == "missing" and inventory_item.kind == "database":
        automatic_fix = "goes on without it, unless you first restore it from a copy"
    manual_fix = (
        store.get_manifest_repair_hint()
        if inventory_item.kind == "manifest"
        else _MANUAL_FIXES.get(inventory_item.kind, "")
    )
    fix = f"`louvre run` {automatic_fix}." if automatic_fix else manual_fix
    return Damage(
        inventory_item.path.relative_to(store.root).as_posix(), inventory_item.kind, problem, fix, bool(automatic_fix)
    )


def verify_workspace(store: Store, progress: Progress) -> Verification:
    """Read every stored file, mark the corrupt ones, and log a checksum for valid files that have none."""
    with ignore_corruption_markers():
        check = IntegrityCheck(store)
        with progress.task("Verifying", len(check.items)) as report_progress:
            problems = check.check_contents(check.items, report_progress)
    problems = confirm_corruption(
        store, {inventory_item.path for inventory_item in problems} | list_marked_files(list_hidden_files(store))
    )
    check.record_new_checksums(problems)
    byte_count = 0
    for inventory_item in check.items:
        with suppress(FileNotFoundError):
            byte_count += inventory_item.path.stat().st_size
    no_checksum_count = len(check.new_checksums.keys() - problems.keys())
    verdict = f"{len(problems):,} damaged or missing" if problems else "no damage found"
    summary = f"Verified {format_count(len(check.items), 'file')} ({byte_count / 1e6:,.0f} MB): {verdict}."
    if no_checksum_count:
        summary += (
            f" For {no_checksum_count:,} there was no checksum, so only structure and consistency were checked, "
            "which can miss a changed byte. "
        )
        has_checksum_log = (store.root / CHECKSUM_LOG_FILE).exists()
        summary += (
            "They have one now." if has_checksum_log else "After the next `louvre run`, verifying gives them one."
        )
    damage = [describe_damage(store, inventory_item, problem) for inventory_item, problem in problems.items()]
    return Verification(damage, len(check.items), byte_count, no_checksum_count, summary)


def confirm_corruption(store: Store, suspect_paths: Collection[Path]) -> FileProblems:
    """Check `suspect_paths` again, since a job or the user may have replaced a file meanwhile.

    Afterwards exactly the corrupt files are marked.
    """
    if not suspect_paths:
        return {}
    with ignore_corruption_markers():
        check = IntegrityCheck(store)
        problems = check.check_contents(check.get_related_items(suspect_paths))
    for inventory_item in problems:
        mark_file_corrupt(inventory_item.path)
    for path in set(suspect_paths) - {inventory_item.path for inventory_item in problems}:
        with suppress(OSError):
            get_marker_path(path).unlink()
    return problems
