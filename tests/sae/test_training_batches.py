import subprocess
import sys

import numpy as np
import pytest

from sae.errors import UserError
from sae.training.batches import Part, TrainingRows


def make_numbered_rows(start, row_count):
    return np.repeat(np.arange(start, start + row_count, dtype=np.float32)[:, None], 2, axis=1)


def make_full_part(array, weight=1.0):
    return Part(array, np.arange(len(array)), weight)


def test_schedule_yields_each_row_once_per_epoch_and_mixes_shards():
    rows = TrainingRows([make_full_part(make_numbered_rows(100 * shard_index, 100)) for shard_index in range(10)], 2)
    first_epoch, second_epoch = rows.schedule_batches(100, seed=0, start=0, stop=20)
    assert sorted(first_epoch.ravel()) == list(range(1000))
    assert all(len(set(batch // 100)) == 10 for batch in first_epoch)
    assert not np.array_equal(first_epoch, second_epoch)


def test_sample_epoch_with_weights_samples_proportionally():
    rows = TrainingRows(
        [
            make_full_part(make_numbered_rows(0, 100), 5),
            make_full_part(make_numbered_rows(0, 70), 0),
            make_full_part(make_numbered_rows(100, 500)),
        ],
        2,
    )
    counts = np.array([np.bincount(rows.sample_epoch(0, epoch_index), minlength=600) for epoch_index in range(50)])
    assert counts.sum(1).tolist() == [600] * 50
    assert (counts[:, :100] == 3).all()
    assert counts[:, 100:].max() == 1 and counts[:, 100:].sum(0).min() > 15


def test_read_across_files_and_memmaps_preserves_order(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(make_numbered_rows(0, 50)))
    np.save(tmp_path / "b.npy", make_numbered_rows(50, 50).astype(np.float16))
    memory_map = np.load(tmp_path / "b.npy", mmap_mode="r")
    rows = TrainingRows([Part(tmp_path / "a.npy", np.array([9, 4])), Part(memory_map[10:], np.array([1, 0]))], 2)
    assert rows.read(np.array([3, 0, 2, 1, 0])).tolist() == [[value] * 2 for value in (60, 9, 61, 4, 9)]


@pytest.mark.skipif(sys.platform == "win32", reason="no open-file limit to lower")
def test_read_with_more_shards_than_open_file_limit_succeeds(tmp_path):
    for shard_index in range(200):
        np.save(tmp_path / f"{shard_index}.npy", make_numbered_rows(3 * shard_index, 3))
    script = """
import resource, sys, numpy as np
from pathlib import Path
from sae.training.batches import Part, TrainingRows
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
rows = TrainingRows([Part(Path(sys.argv[1], f"{i}.npy"), np.arange(3)) for i in range(200)], 2)
assert (rows.read(order := rows.sample_epoch(0, 0))[:, 0] == order).all() and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (make_full_part(make_numbered_rows(0, 5), -1), "weight must be 0 or more"),
        (make_full_part(make_numbered_rows(0, 5), float("nan")), "weight must be 0 or more"),
        (make_full_part(np.zeros((5, 3))), r"shape \(n, 2\) in part 0, got \(5, 3\)"),
        (Part(make_numbered_rows(0, 5), np.array([5])), "from 0 to 4"),
        (Part(make_numbered_rows(0, 5), np.ones(5, bool)), "whole numbers"),
        (Part("missing.npy", np.array([0])), "Cannot read missing.npy"),
    ],
)
def test_training_rows_with_invalid_part_raises(part, message):
    with pytest.raises(UserError, match=message):
        TrainingRows([part], 2)
