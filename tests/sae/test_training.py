from dataclasses import replace

import numpy as np
import pytest
import torch

from sae.errors import LouvreError, UserError
from sae.space import Space
from sae.training import calibration, device_batches, reinitialization, trainer
from sae.training.batches import Part
from sae.training.recipe import Recipe
from sae.training.trainer import calibrate, train

DIM = 32
SPACE = Space("test", DIM)
RECIPE = Recipe(concepts=64, k=3, batch_size=128, steps=20, warmup=5, learning_rate=0.01)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("error")

rng = np.random.default_rng(0)
DIRECTIONS = rng.normal(size=(40, DIM))
DIRECTIONS /= np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)
EMBEDDINGS = ((rng.uniform(1, 2, (3000, 40)) * (rng.random((3000, 40)) < 0.06)) @ DIRECTIONS + 1).astype(np.float32)
EMBEDDINGS += rng.normal(0, 0.01, EMBEDDINGS.shape)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def train_dictionary(embeddings=EMBEDDINGS[:2000], recipe=RECIPE, device="cpu", **options):
    return train(
        [Part(embeddings, np.arange(len(embeddings)))], EMBEDDINGS[2000:2500], SPACE, recipe, device=device, **options
    )


def compute_held_out_r2(dictionary, embeddings=EMBEDDINGS[2500:]):
    return (
        1
        - np.square(dictionary.decode(dictionary.encode(embeddings)) - embeddings).sum()
        / np.square(embeddings - embeddings.mean(0)).sum()
    )


def make_interrupt_callback(steps):
    def interrupt_at_step(completed_steps):
        if completed_steps == steps:
            raise KeyboardInterrupt

    return interrupt_at_step


@pytest.mark.parametrize(
    "settings",
    [{}, {"whitening": 0}, {"standardise": False}, {"standardise": False, "whitening": 0, "init": "random"}],
    ids=str,
)
def test_train_recovers_planted_directions_in_raw_space(settings, device):
    dictionary = train_dictionary(
        recipe=replace(RECIPE, steps=1000, batch_size=256, **settings), device=device
    ).dictionary
    assert compute_held_out_r2(dictionary) > 0.9
    assert ((DIRECTIONS @ dictionary.decoder.T).max(1) > 0.9).mean() > (
        0.9 if settings.get("standardise", True) else 0.8
    )
    np.testing.assert_allclose(np.linalg.norm(dictionary.decoder, axis=1), 1, rtol=1e-5)
    assert dictionary.encode(EMBEDDINGS[2000:2500]).nnz == pytest.approx(3 * 500, abs=2)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"learning_rate": 0.02},
        {"warmup": 10},
        {"cooldown": 0},
        {"reanimation": 0},
        {"standardise": False},
        {"whitening": 0.5},
        {"init": "random"},
        {"batch_size": 32},
    ],
    ids=str,
)
def test_train_is_deterministic_and_depends_on_each_setting(change):
    recipe = replace(RECIPE, steps=8, batch_size=16)
    assert train_dictionary(recipe=recipe).dictionary.id == train_dictionary(recipe=recipe).dictionary.id
    assert (
        train_dictionary(recipe=replace(recipe, **change)).dictionary.id
        != train_dictionary(recipe=recipe).dictionary.id
    )


def test_train_streamed_from_files_matches_in_memory(tmp_path, monkeypatch, device):
    expected = train_dictionary(device=device).dictionary.id
    parts = []
    for index, shard in enumerate(np.split(EMBEDDINGS[:2000], 20)):
        np.save(tmp_path / f"{index}.npy", shard)
        parts.append(Part(tmp_path / f"{index}.npy", np.arange(100)))
    monkeypatch.setattr(device_batches, "WINDOW_BYTES", 300 * DIM * 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    assert train(parts, EMBEDDINGS[2000:2500], SPACE, RECIPE, device=device).dictionary.id == expected


@pytest.mark.parametrize("stop", [7, 15, 20])
def test_train_resumed_from_checkpoint_matches_uninterrupted_run(stop, tmp_path, monkeypatch, device):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    path, reported_steps = tmp_path / "new" / "run.safetensors", []
    with pytest.raises(KeyboardInterrupt):
        train_dictionary(device=device, checkpoint=path, on_step=make_interrupt_callback(stop))
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode  # Other users must be able to resume.
    resumed_run, uninterrupted_run = (
        train_dictionary(device=device, checkpoint=path, on_step=reported_steps.append),
        train_dictionary(device=device),
    )
    assert reported_steps == list(range(stop + 1, 21))
    assert resumed_run.dictionary.id == uninterrupted_run.dictionary.id
    assert np.array_equal(resumed_run.curve["mse"], uninterrupted_run.curve["mse"])
    assert list(path.parent.iterdir()) == [path]


OVERCOMPLETE_RECIPE = replace(RECIPE, concepts=128, k=1, batch_size=256, steps=400)


def test_train_with_reinitialization_has_lower_error(monkeypatch, device):
    reinitialized_mse = train_dictionary(recipe=OVERCOMPLETE_RECIPE, device=device).curve["mse"]
    monkeypatch.setattr(reinitialization, "LAST_REINITIALIZATION_FRACTION", 0)
    assert (
        reinitialized_mse[-50:].mean()
        < 0.98 * train_dictionary(recipe=OVERCOMPLETE_RECIPE, device=device).curve["mse"][-50:].mean()
    )


def test_checkpoint_preserves_used_concept_mask(tmp_path, monkeypatch, device):
    def save_step_98_and_stop(completed_steps):
        monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0 if completed_steps == 97 else 1000)
        make_interrupt_callback(98)(completed_steps)

    options = {"recipe": replace(OVERCOMPLETE_RECIPE, steps=200), "device": device}
    with pytest.raises(KeyboardInterrupt):
        train_dictionary(**options, checkpoint=tmp_path / "run", on_step=save_step_98_and_stop)
    assert (
        train_dictionary(**options, checkpoint=tmp_path / "run").dictionary.id
        == train_dictionary(**options).dictionary.id
    )


def test_train_with_mismatched_or_corrupt_checkpoint_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    path = tmp_path / "run.safetensors"
    train_dictionary(recipe=replace(RECIPE, steps=2), checkpoint=path)
    with pytest.raises(UserError, match="belongs to another recipe"):
        train_dictionary(checkpoint=path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"corrupt .* Delete it"):
        train_dictionary(checkpoint=path)


@pytest.mark.parametrize(
    ("invalid_value", "message"),
    [(np.nan, r"row \d+ of part 0 contains NaN"), (1e30, r"diverged: the loss was not finite at step \d+")],
)
def test_train_with_invalid_input_mid_run_raises_and_keeps_last_checkpoint(
    invalid_value, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(device_batches, "WINDOW_BYTES", 1)
    embeddings, path, reported_steps = EMBEDDINGS[:2000].copy(), tmp_path / "run.safetensors", []
    with pytest.raises(LouvreError, match=message):
        train_dictionary(
            embeddings,
            checkpoint=path,
            on_step=lambda completed_steps: embeddings[:, 0].fill(invalid_value) if completed_steps == 5 else None,
        )
    assert (
        train_dictionary(checkpoint=path, on_step=reported_steps.append).dictionary.id
        == train_dictionary().dictionary.id
    )
    assert reported_steps[0] > 5


def test_train_on_divergence_raises_with_learning_rate(device):
    with pytest.raises(LouvreError, match=r"Training diverged.*Lower the learning rate \(1e\+30\)"):
        train_dictionary(recipe=replace(RECIPE, learning_rate=1e30), device=device)


def test_train_with_non_finite_row_raises_with_row_index():
    embeddings = EMBEDDINGS[:2000].copy()
    embeddings[1234, 5] = np.inf
    with pytest.raises(UserError, match="row 1234 of part 0 contains NaN or infinity"):
        train_dictionary(embeddings)


@pytest.mark.parametrize(
    ("embeddings", "message"), [(EMBEDDINGS[[0] * 100], "embeddings are equal"), (EMBEDDINGS * 1e25, "Scale them")]
)
def test_train_with_degenerate_data_raises(embeddings, message):
    with pytest.raises(UserError, match=message):
        train_dictionary(embeddings)


@pytest.mark.parametrize(
    "calibration_embeddings",
    [EMBEDDINGS[:0], EMBEDDINGS[:9, :5], EMBEDDINGS[:9] * np.nan],
    ids=["empty", "narrow", "NaN"],
)
def test_train_with_invalid_calibration_rows_raises_before_first_step(calibration_embeddings):
    with pytest.raises(UserError, match=r"[Cc]alibration"):
        train([Part(EMBEDDINGS, np.arange(2000))], calibration_embeddings, SPACE, RECIPE, on_step=pytest.fail)


def test_train_with_few_distinct_rows_initialises_distinct_concepts():
    decoder = train_dictionary(np.tile(EMBEDDINGS[:10], (10, 1)), replace(RECIPE, steps=1)).dictionary.decoder
    assert np.triu(decoder @ decoder.T, 1).max() < 0.9999


def test_train_with_many_steps_averages_curve_points(monkeypatch):
    full_curve = train_dictionary().curve
    monkeypatch.setattr(trainer, "MAX_CURVE_POINTS", 7)
    averaged_curve = train_dictionary().curve
    assert list(averaged_curve) == ["step", "mse", "dead", "threshold"]
    assert averaged_curve["step"].tolist() == [3, 6, 9, 12, 15, 18, 20]
    assert averaged_curve["mse"][1] == pytest.approx(full_curve["mse"][3:6].mean())


@pytest.mark.parametrize("k", [1, 5, 64])
def test_calibrate_in_tiles_activates_k_or_all_positive_concepts(k, monkeypatch, device):
    monkeypatch.setattr(calibration, "TILE_SIZE", 1000)
    dictionary = train_dictionary().dictionary
    positive_count = (dictionary.compute_preactivations(EMBEDDINGS) > 0).sum()
    assert calibrate(dictionary, EMBEDDINGS, k, device).encode(EMBEDDINGS).nnz == pytest.approx(
        min(k * len(EMBEDDINGS), positive_count), abs=1
    )
