"""The quality and cost of a workspace's labels: `python benchmarks/labels.py WORKSPACE [COHORT]`.

The workspace must be labelled and scored. It is only read. Three things are printed:

- the scores of even and odd concepts separately, so that a labeller can be tuned on one set and tested on the other;
- whether aesthetic concepts vary more by generator, relative to prompt, than subject concepts do;
- the time to extract an image's features as the labeller and the judge do, and at the model's full size.
"""

import sys
import time

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from interp import Workspace
from interp.autointerp.vlm_features import VlmFeatureExtractor
from interp.settings import DEFAULT_LOCAL_VLM
from interp.stats.cohorts import select_cohort_rows, select_prompted_rows
from interp.workspace.labels import UNCLEAR
from sae.images import read_image

TIMED_IMAGE_COUNT = 24


def report_scores(workspace: Workspace) -> None:
    scores = workspace.scores().dropna(subset="score")
    for title, rows in {
        "all": scores,
        **dict(list(scores.groupby(np.where(scores.concept % 2, "odd", "even")))),
    }.items():
        names = rows.name[rows.name != UNCLEAR]
        print(
            f"{title:4} {len(rows)} labels: mean {rows.score.mean():.3f} ± {rows.score.sem():.3f}, strongest quarter "
            f"{rows.top_score.mean():.3f}, control {rows.control.mean():.3f}, {rows.weak.mean():.0%} weak, "
            f"{len(rows) - len(names)} unclear, {names.nunique()} distinct, the commonest "
            f"{names.value_counts().head(3).to_dict()}"
        )


def report_aesthetic_flag(workspace: Workspace, cohort: str | None) -> None:
    """Compare the generator's fraction of the variance between aesthetic and subject concepts.

    A concept's fraction is the variance of its generator means, divided by that plus the variance of its prompt means.
    """
    reader = workspace.read()
    rows = select_cohort_rows(select_prompted_rows(reader.images[reader.images.status == "ok"]))
    cohort = cohort or rows.cohort.mode()[0]
    rows = rows[rows.cohort == cohort]
    labelled_concepts = reader.concepts[
        reader.concepts.aesthetic.notna() & (reader.concepts.name != UNCLEAR)
    ].set_index("concept")
    codes = reader.read_activations(rows.image_id.tolist(), labelled_concepts.index.tolist())
    codes = codes.pivot(index="image_id", columns="concept", values="activation").reindex(rows.image_id).fillna(0)
    cells = codes.groupby([rows.group.to_numpy(), rows.prompt.to_numpy()]).mean()
    generator_variance, prompt_variance = (cells.groupby(level=level).mean().var() for level in (0, 1))
    fractions: pd.Series = generator_variance / (generator_variance + prompt_variance)
    aesthetic, subject = (fractions[labelled_concepts.aesthetic[fractions.index] == flag] for flag in (True, False))
    test = mannwhitneyu(aesthetic, subject, alternative="greater")
    print(
        f"{cohort}: the median share of the generator is {aesthetic.median():.3f} for {len(aesthetic)} aesthetic "
        f"concepts and {subject.median():.3f} for {len(subject)} subject concepts; "
        f"AUROC {test.statistic / len(aesthetic) / len(subject):.2f}, one-sided p {test.pvalue:.2g}"
    )


def report_speed(workspace: Workspace) -> None:
    workspace_reader = workspace.read()
    image_ids = workspace_reader.exemplars.image_id.unique()[: TIMED_IMAGE_COUNT + 1]
    images = [read_image(thumbnail) for thumbnail in map(workspace_reader.read_thumbnail, image_ids) if thumbnail]
    seconds = []
    for is_full_size in (False, True):
        extractor = VlmFeatureExtractor(DEFAULT_LOCAL_VLM)
        if is_full_size:
            extractor._image_size, extractor._upsampling_indices = 2 * extractor._image_size, slice(None)  # type: ignore[assignment]
        extractor.extract_features(images[:1])
        start = time.perf_counter()
        extractor.extract_features(images[1:])
        seconds.append((time.perf_counter() - start) / TIMED_IMAGE_COUNT)
    print(f"A picture takes {seconds[0]:.3f} s, and {seconds[1] / seconds[0]:.1f} times that at full size")


if __name__ == "__main__":
    workspace = Workspace(sys.argv[1])
    report_scores(workspace)
    report_aesthetic_flag(workspace, sys.argv[2] if len(sys.argv) > 2 else None)
    report_speed(workspace)
