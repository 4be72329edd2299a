"""How much style information a workspace's codes retain: `python benchmarks/quality.py WORKSPACE [DICTIONARY]`.

Ridge probes predict each artwork's artist and each generated image's generator. Groups are also scored in two halves,
alternating by name, so that settings can be chosen on the first half and confirmed on the second.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from interp import Workspace

REPEATS = 3


def compute_probe_accuracy(values: np.ndarray, groups: np.ndarray, prompts: np.ndarray | None = None) -> np.ndarray:
    """Return the accuracy on all images and on each half of `groups`. No prompt is split across folds."""
    model = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 9)))
    splitter = StratifiedKFold if prompts is None else GroupKFold
    folds = (splitter(5, shuffle=True, random_state=seed) for seed in range(REPEATS))
    accuracy = np.mean(
        [cross_val_predict(model, values, groups, groups=prompts, cv=cv) == groups for cv in folds], axis=0
    )
    in_first_half = np.isin(groups, np.unique(groups)[::2])
    return np.array([accuracy.mean(), accuracy[in_first_half].mean(), accuracy[~in_first_half].mean()])


def main(path: str, dictionary: str | None = None) -> None:
    workspace = Workspace(path, dictionary=dictionary)
    workspace.profile()
    reader = workspace.read()
    with TemporaryDirectory() as directory:
        workspace.export("embeddings", Path(directory) / "e.parquet")
        table = pd.read_parquet(Path(directory) / "e.parquet")
    embeddings = np.stack(table.embedding)
    images = reader.images.merge(table[["image_id"]].reset_index(names="row"))
    tasks = {"artists": images[images.kind == "artwork"]}
    tasks |= {f"{name} generators": rows for name, rows in images[images.kind == "generated"].groupby("prompt_set")}
    print("probe: all groups, first half, second half")
    for label, values in (("embeddings", embeddings), ("codes", workspace.dictionary().encode(embeddings).toarray())):
        for task, rows in tasks.items():
            if (group_count := rows.group.nunique()) > 1:
                prompts = None if task == "artists" else rows.prompt_id.to_numpy()
                scores = compute_probe_accuracy(values[rows.row], rows.group.to_numpy(), prompts)
                print(f"{label}, {group_count} {task}: {scores.round(3)}, {(scores * group_count).round(1)} x chance")

    artists = reader.profiles[reader.profiles.kind == "artwork"]
    sizes = (artists.style_weight > 0).groupby(artists.group).sum()
    print(f"concepts in an artist's style profile: least {sizes.min()}, median {sizes.median()}")
    print(workspace.status().metrics)
    if len(ranks := reader.concepts.rise_rank.dropna()):
        print(f"{len(ranks)} prototypes: {(ranks <= 5).sum()} among the five largest rises, {(ranks == 1).sum()} first")


if __name__ == "__main__":
    main(*sys.argv[1:])
