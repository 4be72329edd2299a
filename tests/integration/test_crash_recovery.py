"""Each writing stage as a real process: killed or given a full disk at random steps, and against a second writer.

LOUVRE_FAULT_ROUNDS makes the random part longer, and LOUVRE_FAULT_SEED another.
"""

import os
import random
import re
import shutil
import signal
import sys
from functools import cache

import numpy as np
import pytest
import tomli_w

from interp import Workspace
from interp.corpus.sample import build_sample
from tests.interp.autointerp.test_taxonomy import make_responder
from tests.support.fault_injection import CommandRunner, assert_tables_equal, collect_tables
from tests.support.file_corruption import truncate_file
from tests.support.mock_llm_server import MOCK_API_KEY, MockLlmServer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
ROUNDS, SEED = int(os.environ.get("LOUVRE_FAULT_ROUNDS", "1")), os.environ.get("LOUVRE_FAULT_SEED", "")
# Each starts from what the one before it left, and `import` from nothing.
STAGES = {
    "add": "add {source} {extra}",
    "train": "train",
    "index": "index",
    "profile": "profile",
    "render": "render --top 3",
    "label": "label --top 12",
    "score": "score",
    "taxonomy": "taxonomy --yes --concurrency 1 {hosted}",
    "audit": "audit --no-reencode",
    "report": "report -o {here}/report",
    "export": "export codes -o {here}/codes.csv",
    "bundle": "sae export -o {here}/bundle",
    "remove": "remove {extra}",
    "import": "sae import {bundle}",
}


class StageRunner:
    """Runs stages in order. Each state has a directory with the workspace `w` and the commands' outputs."""

    def __init__(self, root, commands, server, settings):
        self.commands, self._root, self.get_expected_results = commands, root, cache(self._run_without_faults)
        source = build_sample(root / "source", per_style=12)
        extra_source = root / "extra"
        extra_source.mkdir()
        for index, path in enumerate(sorted(source.glob("*/*.webp"))[:4]):
            (extra_source / f"{index}.webp").write_bytes(path.read_bytes() + b"another id")
        hosted_flags = " ".join(server.get_cli_flags("openai"))
        self._placeholders = {
            "source": source,
            "extra": extra_source,
            "hosted": hosted_flags,
            "bundle": root / "bundle" / "bundle",
        }
        (root / "nothing" / "w").mkdir(parents=True)
        (root / "nothing" / "w" / "louvre.toml").write_text(tomli_w.dumps(settings))

    def prepare_workspace(self, stage, directory):
        """Copy the state that `stage` starts from to `directory`, and return its workspace."""
        previous_stage = dict(zip(list(STAGES)[1:], STAGES, strict=False)).get(stage)
        if previous_stage:
            self.get_expected_results(previous_stage)
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(self._root / (previous_stage if previous_stage and stage != "import" else "nothing"), directory)
        return Workspace(directory / "w")

    def run(self, stage, directory, **fault):
        arguments = STAGES.get(stage, stage).format(here=directory, **self._placeholders).split()
        return self.commands.run(*arguments, "-w", directory / "w", **fault)

    def _run_without_faults(self, stage):
        """Return the steps, tables and outputs of `stage` when no fault is injected."""
        workspace = self.prepare_workspace(stage, directory := self._root / stage)
        result = self.run(stage, directory)
        assert result.code == 0, result.errors
        return result.steps, collect_tables(workspace), read_outputs(directory)


@pytest.fixture(scope="module")
def stages(tmp_path_factory, tiny_settings):
    with CommandRunner() as commands, MockLlmServer() as server:
        server.answer = make_responder()
        yield StageRunner(tmp_path_factory.mktemp("stages"), commands, server, tiny_settings)


@pytest.fixture(autouse=True)
def api_key_environment(environment_without_keys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", MOCK_API_KEY)


def read_outputs(directory):
    """Return the contents of the deterministic output files in `directory`."""
    patterns = ("codes.csv", "report/tables/[!.]*", "bundle/prototypes/*")
    return {path.relative_to(directory): path.read_bytes() for pattern in patterns for path in directory.glob(pattern)}


def get_costly_file_mtimes(workspace):
    """Return the modification time of each committed file that is costly to recompute."""
    store = workspace._store
    paths = [store.get_shard(name).embeddings_path for name in store.read_manifest().shards]
    for dictionary_store in store.list_dictionaries():
        paths += [
            dictionary_store.weights_path,
            *dictionary_store.path.glob("codes/[!.]*"),
            *map(dictionary_store.get_prototype_path, dictionary_store.get_rendered_concepts()),
        ]
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_no_partial_files(workspace, directory, expected_outputs):
    """Nothing half-written is there to be read."""
    assert read_outputs(directory).items() <= expected_outputs.items()
    if workspace._store.exists():
        assert workspace.verify().damage == []
        workspace.status()


def assert_rerun_completes(stages, stage, directory):
    _, expected, expected_outputs = stages.get_expected_results(stage)
    workspace = Workspace(directory / "w")
    mtimes = get_costly_file_mtimes(workspace) if workspace._store.exists() and stage != "remove" else {}
    result = stages.run(stage, directory)
    # A kill after the last write leaves nothing to do.
    assert result.code == 0 or "is not a source" in result.errors, result.errors
    assert_tables_equal(collect_tables(workspace), expected)
    assert read_outputs(directory) == expected_outputs and mtimes.items() <= get_costly_file_mtimes(workspace).items()
    assert workspace.repair()[0].message == "Nothing is known to be damaged."
    assert not [path for pattern in (".draft*", ".tmp*") for path in workspace.path.rglob(pattern)]
    assert len(list(workspace.path.glob("shards/*.parquet"))) == len(workspace._store.read_manifest().shards)


@pytest.mark.parametrize("stage", STAGES)
def test_stage_after_random_faults_equals_uninterrupted_run(stages, stage, tmp_path):
    steps, _, expected_outputs = stages.get_expected_results(stage)
    rng, fault_count = random.Random(stage + SEED), 0
    for _ in range(ROUNDS):
        workspace, remaining_steps = stages.prepare_workspace(stage, directory := tmp_path / "here"), len(steps)
        # A kill always takes effect. The others do not if the files written are smaller than `byte_limit`.
        for fault in ["kill", *rng.sample(["cut", "full"], 2)]:
            trigger, byte_limit = rng.randrange(max(remaining_steps, 1)), int(2 ** rng.uniform(0, 15))
            result = stages.run(stage, directory, fault=fault, trigger=trigger, byte_limit=byte_limit)
            print(fault, trigger, byte_limit, result.code, result.steps[trigger : trigger + 1], result.errors)
            assert_no_partial_files(workspace, directory, expected_outputs)
            if result.code in (0, 2):
                break
            fault_count += 1
            remaining_steps -= trigger // 2
            if result.code not in (-signal.SIGKILL, -signal.SIGXFSZ):
                assert result.code == 1 and "Traceback" not in result.errors
                assert re.fullmatch(
                    r"louvre: No disk space is left to write \S+ Free some.*", result.errors.splitlines()[-1]
                )
        assert_rerun_completes(stages, stage, directory)
    assert fault_count


def test_repair_after_random_faults_resumes(stages, tmp_path):
    rng = random.Random(SEED)
    for _ in range(ROUNDS):
        workspace = stages.prepare_workspace("render", directory := tmp_path / "here")
        files = workspace._store.get_shard(list(workspace._store.read_manifest().shards)[-1]).files
        for part in ("embeddings", *rng.sample(["rows", "thumbnails", "index"], rng.randint(1, 3))):
            truncate_file(files[part])
        for fault in rng.sample(["kill", "cut", "full"], 3):
            result = stages.run(
                "repair", directory, fault=fault, trigger=rng.randrange(40), byte_limit=rng.randrange(2**14)
            )
            assert "Traceback" not in result.errors
        assert stages.run("run --top 0", directory).code == 0 and workspace.verify().sound
        assert_tables_equal(collect_tables(workspace), stages.get_expected_results("profile")[1])


@pytest.mark.parametrize(
    ("stage", "trigger", "file"), [("index", "Popen", ".faiss"), ("label", "connect", "labels.sqlite")], ids=str
)
def test_faiss_worker_and_sqlite_report_full_disk(stages, tmp_path, stage, trigger, file):
    workspace = stages.prepare_workspace(stage, directory := tmp_path / "here")
    result = stages.run(stage, directory, fault="full", trigger=trigger, byte_limit=100)
    assert result.code == 1
    assert re.match(rf"louvre: No disk space is left to write \S+{file}\. ", result.errors.splitlines()[-1]), (
        result.errors
    )
    assert workspace.verify().sound


@pytest.mark.parametrize(
    ("first_stage", "trigger", "second_stage"),
    [
        ("add", "shards/.draft-", "add"),
        ("train", ".draft-curve", "train"),
        ("train", ".draft-curve", "remove"),
        ("index", "codes/.draft-", "index"),
        ("index", ".draft-fit", "remove"),
        ("profile", ".draft-deviations", "profile"),
        ("render", "prototypes/.draft-", "render"),
        ("label", ".draft-labels", "label"),
        ("score", ".draft-scores", "score"),
        ("taxonomy", ".draft-trees", "taxonomy"),
        ("audit", ".draft-audit.parquet", "audit"),
        ("report", ".draft-report.html", "report"),
        ("export", "os.rename", "export"),
        ("remove", "/shards/", "add"),
        ("remove", "/shards/", "index"),
    ],
)
def test_concurrent_writer_is_refused_without_corruption(stages, tmp_path, first_stage, trigger, second_stage):
    _, expected, expected_outputs = stages.get_expected_results(first_stage)
    workspace = stages.prepare_workspace(first_stage, directory := tmp_path / "here")
    assert stages.run(first_stage, directory, fault="pause", trigger=trigger).code is None
    try:
        refusal = stages.run(second_stage, directory)
    finally:
        result = stages.commands.resume()
    assert refusal.code == 1 and "Traceback" not in refusal.errors
    assert re.match(r"louvre: Another louvre job is writing .* Run this again", refusal.errors.splitlines()[-1])
    assert result.code == 0, result.errors
    assert_tables_equal(collect_tables(workspace), expected)
    assert read_outputs(directory) == expected_outputs and workspace.verify().sound


@pytest.mark.parametrize("fault", ["pause", "kill"])
def test_repair_deletes_temporary_files_of_dead_jobs_only(stages, tmp_path, fault):
    workspace = stages.prepare_workspace("add", directory := tmp_path / "here")
    steps = stages.get_expected_results("add")[0]
    trigger = next(index for index, step in enumerate(steps) if re.match(r"os.rename .*shards/.*\.parquet", step))
    stages.run("add", directory, fault=fault, trigger=trigger)
    files_before = sorted(workspace.path.glob("shards/*"))
    workspace.repair()
    files_after = sorted(workspace.path.glob("shards/*"))
    if fault == "pause":
        assert stages.commands.resume().code == 0
    assert any(".draft-" in path.name for path in files_before) and files_after == (
        files_before if fault == "pause" else []
    )


def test_labels_saved_before_crash_are_not_requested_again(workspace_copy, labellers, monkeypatch):
    from interp.workspace.labels import LabelStore

    add_labels = LabelStore.add_entries

    def add_labels_then_interrupt(label_store, entries):
        add_labels(label_store, entries)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LabelStore, "add_entries", add_labels_then_interrupt)
        workspace_copy.label(20)
    assert workspace_copy.status().get_stage_state("label") == "stale"
    workspace_copy.label(20)
    requested_concepts = [item.concept for labeller in labellers for item in labeller.received_evidence]
    assert len(requested_concepts) == len(np.unique(requested_concepts)) == 12
    assert workspace_copy.status().get_stage_state("label") == "done"
