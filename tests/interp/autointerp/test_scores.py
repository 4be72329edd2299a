"""The `score` job: test image sampling, stored scores, and the local and hosted judges."""

import io
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

from interp import Workspace
from interp.autointerp.image_sampling import ContrastSampler
from interp.autointerp.judges import compute_auroc
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.scores import ScoreStore
from sae.errors import UserError
from tests.conftest import use_counting_labeller
from tests.support.mock_llm_server import COST_PER_CALL

CHANNELS = ("red", "green", "blue")
LABEL_COUNT = 6


@pytest.fixture(scope="module")
def colour_workspace(tmp_path_factory, tiny_encoder):
    """400 noisy images of two kinds, and 60 near-duplicates. Each label names its concept's dominant colour channel."""
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("coloured")
    for index in range(400):
        pixels = rng.integers(30, 226, 3) + rng.integers(-30, 30, (8, 9, 1))
        image = Image.fromarray(pixels.astype(np.uint8)).resize((36, 32))
        directory = root / ("photo" if index % 3 else "artwork")
        directory.mkdir(exist_ok=True)
        for compression_level in (1, 9)[: 1 + (index < 60)]:
            image.save(directory / f"{index}-{compression_level}.png", compress_level=compression_level)
    workspace = Workspace(root / "workspace", encoder={"model": str(tiny_encoder), "layers": (2,)})
    for kind in ("photo", "artwork"):
        workspace.add(root / kind, kind=kind)
    workspace.train(steps=150, concepts=16, k=4)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_counting_labeller(monkeypatch)
        workspace.label(LABEL_COUNT)
    reader = workspace.read()
    for concept in workspace.scores().concept:
        tints = [
            compute_tint(Image.open(io.BytesIO(reader.read_thumbnail(image_id))))
            for image_id in reader.top_images(concept).image_id
        ]
        add_label(workspace, concept, f"{CHANNELS[np.mean(tints, 0).argmax()]} {concept}")
    return workspace


@pytest.fixture
def workspace(colour_workspace, tmp_path):
    return Workspace(shutil.copytree(colour_workspace.path, tmp_path / "copy"))


@pytest.fixture
def encoded_images(monkeypatch):
    """The images passed to a mock of the local model, whose features are the colour channels."""
    images = []

    class MockExtractor:
        def __init__(self, *_):
            pass

        def extract_features(self, batch):
            images.extend(batch := list(batch))
            return np.array([compute_tint(image) for image in batch])

        def embed_texts(self, texts):
            return np.array([[channel in text for channel in CHANNELS] for text in texts], float)

    monkeypatch.setattr("interp.autointerp.vlm_features.VlmFeatureExtractor", MockExtractor)
    return images


def compute_tint(image):
    mean = np.asarray(image.convert("RGB")).mean((0, 1))
    return mean - mean.mean()


def get_dictionary_store(workspace):
    return workspace._create_context().get_dictionary_store()


def add_label(workspace, concept, name):
    label = Label(concept, name, "colour", None, True, (), None)
    get_dictionary_store(workspace).label_store.add_entries(
        [LabelEntry(label, workspace._create_context().settings.label.source, [])]
    )


def rate_grid_cells(call):
    """Reply as a hosted judge, rating each numbered cell of the image in `call` by its colour."""
    image_count, name = int(re.search(r"grid of (\d+)", call.prompt)[1]), call.prompt.split("Description: ")[1]
    channel = next(index for index, word in enumerate(CHANNELS) if word in name.split("\n")[0])
    grid, ratings = Image.open(io.BytesIO(call.image)), []
    for index in range(image_count):
        left, top = index % 8 * 198, index // 8 * 224 + 26
        fit = 5 + compute_tint(grid.crop((left, top, left + 192, top + 192)))[channel] / 16
        ratings.append({"image": index + 1, "fit": int(np.clip(fit, 0, 10))})
    return {"ratings": ratings[::-1]}


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=20)] * 2)
def test_auroc_with_ties_matches_scikit_learn(positives, negatives):
    expected = roc_auc_score([1] * len(positives) + [0] * len(negatives), positives + negatives)
    assert compute_auroc(np.array(positives), np.array(negatives)) == pytest.approx(expected)


def test_score_is_high_for_true_labels_and_low_for_shuffled_labels(workspace, encoded_images):
    outcome = workspace.score()
    details, scores = outcome.details, workspace.scores()
    assert (details["scored"], details["distinct"], details["controls"]) == (LABEL_COUNT,) * 3
    assert details["top_mean"] > details["mean"] > 0.7 and details["control"] < 0.6
    assert sorted(scores.control_name) == sorted(scores.name) and (scores.control_name != scores.name).all()
    assert workspace.read().concepts.set_index("concept").score[scores.concept].tolist() == scores.score.tolist()
    assert "overestimates" in outcome.message


def test_score_images_are_unseen_matched_by_kind_and_stratified(workspace, encoded_images):
    workspace.score()
    reader, dictionary_store = workspace.read(), get_dictionary_store(workspace)
    images = reader.images.set_index("image_id")
    source_names = images.path.str.split("-").str[0]
    for score in ScoreStore(dictionary_store).read_table(include_images=True).itertuples():
        test_image_ids, seen_ids = (
            score.activating + score.inactive,
            list(dictionary_store.label_store.get_seen_images()[score.concept]),
        )
        assert (
            len(seen_ids) > 12
            and not set(source_names[test_image_ids]) & set(source_names[seen_ids])
            and source_names[test_image_ids].is_unique
        )
        assert images.kind[score.activating].tolist() == images.kind[score.inactive].tolist()
        codes = reader.read_activations(images.index, [score.concept]).set_index("image_id").activation
        assert not set(score.inactive) & set(codes.index) and codes[score.activating].is_monotonic_decreasing
        ranks = codes.drop(seen_ids, errors="ignore").rank(pct=True)[score.activating]
        assert np.histogram(ranks, 4, (0, 1))[0].min() >= len(ranks) / 8


def test_score_encodes_each_image_once(workspace, encoded_images):
    workspace.score()
    scores = ScoreStore(get_dictionary_store(workspace)).read_table(include_images=True)
    test_image_ids = [*scores.activating.sum(), *scores.inactive.sum()]
    assert len(encoded_images) == len(set(test_image_ids)) < len(test_image_ids) / 2


def test_sample_is_independent_of_other_concepts_and_merge_threshold(colour_workspace, monkeypatch):
    monkeypatch.setattr("interp.autointerp.image_sampling._MAX_ACTIVATING_CANDIDATES", 20)
    context, concept = colour_workspace._create_context(), colour_workspace.scores().concept[0]
    expected_sample = ContrastSampler(context, context.get_dictionary_store(), [concept]).sample_for_testing(
        concept, [], 4
    )
    monkeypatch.setattr("interp.autointerp.image_sampling._MERGE_THRESHOLD", 1)
    assert (
        ContrastSampler(context, context.get_dictionary_store(), range(16)).sample_for_testing(concept, [], 4)
        == expected_sample
    )
    assert len(expected_sample.activating) == 16


def test_score_after_rename_is_reset_and_restored_by_undo(workspace, encoded_images):
    workspace.score()
    original_scores = workspace.scores()
    first, second = original_scores.concept[:2]
    workspace.edit(first, name="Nothing in particular")
    add_label(workspace, second, "something else")
    assert workspace.scores().score.isna().tolist() == [True, True] + [False] * (LABEL_COUNT - 2)
    assert workspace.score().details["new"] == 2
    assert workspace.scores().score[:2].tolist() == [0.5, 0.5] and workspace.scores().weak[:2].all()
    workspace.undo(first)
    assert workspace.scores().score[0] == original_scores.score[0]


def test_score_counts_unclear_as_chance_and_skips_excluded(workspace, encoded_images):
    first, second, third = workspace.scores().concept[:3]
    add_label(workspace, first, "unclear")
    workspace.edit(second, excluded=True)
    details = workspace.score(3).details
    scores = workspace.scores().set_index("concept").score
    assert scores[first] == 0.5 and second not in scores and scores.count() == 2
    assert (details["unclear"], details["distinct"]) == (1, 1)
    assert details["mean"] == pytest.approx((0.5 + scores[third]) / 2)


def test_score_after_interruption_resumes_unless_redo(workspace, encoded_images, monkeypatch):
    original_add = ScoreStore.add_scores

    def add_or_interrupt(score_store, scores):
        if len(score_store.read_table()) == 2:
            raise KeyboardInterrupt
        original_add(score_store, scores)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ScoreStore, "add_scores", add_or_interrupt)
        workspace.score()
    assert [workspace.score(redo=redo).details["new"] for redo in (False, False, True)] == [
        LABEL_COUNT - 2,
        0,
        LABEL_COUNT,
    ]


def test_score_with_too_few_unseen_images_skips_concept(workspace, encoded_images):
    concept = workspace.scores().concept[0]
    entry = get_dictionary_store(workspace).label_store.get_best_labels()[concept]
    get_dictionary_store(workspace).label_store.add_entries(
        [entry._replace(other_images=workspace.read().images.image_id.tolist()[10:])]
    )
    outcome = workspace.score(1)
    assert outcome.details["mean"] is None and "1 could not be tested" in outcome.message and not encoded_images


def test_score_without_labels_raises(workspace):
    get_dictionary_store(workspace).label_store.path.unlink()
    with pytest.raises(UserError, match=r"no labels to score\. Run `louvre label`"):
        workspace.score()


@pytest.mark.parametrize("provider", ["gemini", "openai"])
def test_hosted_judge_rates_shuffled_grid_and_pays_once(workspace, server, encoded_images, provider):
    server.answer, options = rate_grid_cells, server.get_api_options(provider)
    estimate = workspace.score(**options, dry_run=True).details
    assert estimate["requests"] == 2 * LABEL_COUNT and estimate["grids"] and not server.calls
    details = workspace.score(**options, max_cost=1).details
    assert details["mean"] > 0.7 and details["control"] < 0.6 and details["cost"] == pytest.approx(server.bill)
    fits = [rating["fit"] for call in server.calls for rating in rate_grid_cells(call)["ratings"]]
    halves = np.array(fits).reshape(len(server.calls), 2, -1)
    assert abs(np.mean([compute_auroc(*pair) for pair in halves]) - 0.5) < 0.1
    workspace.score(**options)
    workspace.score(redo=True)
    assert len(server.calls) == 2 * LABEL_COUNT and not encoded_images


def test_hosted_judge_requires_confirmation_and_resumes_after_max_cost(workspace, server, louvre):
    server.answer = rate_grid_cells
    with pytest.raises(UserError, match="Nothing was spent"):
        workspace.score(**server.get_api_options("gemini"))
    command = ("score", "-w", workspace.path, *server.get_cli_flags("gemini"), "--json", "--max-cost")
    exit_code, output, _ = louvre(*command, 20 * COST_PER_CALL / 1.5)
    assert exit_code == 3 and 0 < json.loads(output)["details"]["scored"] < LABEL_COUNT
    exit_code, output, _ = louvre(*command, 1)
    assert (
        exit_code == 0
        and json.loads(output)["details"]["scored"] == LABEL_COUNT
        and len(server.calls) == 2 * LABEL_COUNT
    )


def test_hosted_judge_with_incomplete_reply_stores_no_score(workspace, server):
    server.answer = lambda call: {"ratings": rate_grid_cells(call)["ratings"][1:]}
    details = workspace.score(1, **server.get_api_options("openai"), yes=True).details
    assert details["statuses"] == {"malformed": 2} and details["scored"] == 0
    server.answer = rate_grid_cells
    assert workspace.score(1, **server.get_api_options("openai"), yes=True, retry=True).details["scored"] == 1
