"""The real local encoder and the default recipe on the sample, whose styles are known."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import cross_val_score

from interp import Workspace


@pytest.fixture(scope="module")
def demo_workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("demo"))
    # The real labeller takes over a second for each image on a CPU without bfloat16.
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("interp.autointerp.image_sampling._LABELLING_POOL_SIZE", 16)
        workspace.demo(top=1)
    workspace.render(3)
    return workspace


def test_demo_on_real_models_finishes_every_stage(demo_workspace):
    status = demo_workspace.status()
    assert status.synthetic and {stage.state for stage in status.stages} == {"done"}
    assert status.metrics["r2"] > 0.85 and status.metrics["dead_share"] < 0.05
    concepts = demo_workspace.read().concepts.dropna(subset="prototype")
    assert len(concepts) == 3 and concepts.label.count() == 1 and concepts.rise_rank.median() <= 5


def test_demo_codes_classify_planted_styles(demo_workspace, tmp_path):
    demo_workspace.export("codes", tmp_path / "codes.parquet")
    codes = pd.read_parquet(tmp_path / "codes.parquet").pivot(index="image_id", columns="concept", values="activation")
    styles = demo_workspace.read().images.set_index("image_id").group[codes.index].to_numpy()
    assert cross_val_score(RidgeClassifierCV(np.logspace(0, 4, 5)), codes.fillna(0), styles).mean() > 0.9


def test_top_deviation_has_exemplars_from_its_generator(demo_workspace):
    reader = demo_workspace.read()
    styles = reader.images[reader.images.kind == "generated"].set_index("image_id").group
    top_deviations = reader.deviations.sort_values("effect").groupby("group").last()
    assert set(top_deviations.index) == set(styles) and (top_deviations.q < 0.05).all() and (top_deviations.z > 0).all()
    for group, concept in top_deviations.concept.items():
        assert reader.exemplars.image_id[reader.exemplars.concept == concept].map(styles).mode()[0] == group
