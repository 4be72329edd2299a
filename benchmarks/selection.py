"""The quality of `louvre select` against controls, and its cost on a large pool.

    python benchmarks/selection.py quality WORKSPACE    # with artworks by several artists, and photographs
    python benchmarks/selection.py speed WORKSPACE      # such as the million that large_workspace.py makes

Neither writes to the workspace. The score was chosen on the splits with seeds 0 to 9, so these start at 100.
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd

from interp import Workspace
from interp.corpus.records import read_usable_records
from interp.exemplars.image_lookup import ImageLookup
from interp.stats.resampling import normalize_vectors
from interp.tuning.deduplication import deduplicate_ranking
from interp.tuning.selection import select_images
from interp.tuning.selection_scores import TargetScorer

FIRST_SEED = 100


def generate_splits(images, rng):
    """Yield the name and the boolean mask of each random target set."""
    for kind in ("artwork", "photo"):
        kind_rows = np.flatnonzero(images.kind == kind)
        yield f"half of {kind}", np.isin(np.arange(len(images)), rng.permutation(kind_rows)[: len(kind_rows) // 2])
    artists = rng.permutation(images.group[images.kind == "artwork"].unique())
    yield (
        "half of the artists",
        (images.kind.eq("artwork") & images.group.isin(artists[: len(artists) // 2])).to_numpy(),
    )


def measure_quality(workspace: Workspace, split_count: int, top_count: int) -> None:
    reader = workspace.read()
    images, image_lookup = (
        reader.images.query("status == 'ok'").drop_duplicates("image_id"),
        reader.record_index.image_lookup,
    )
    codes, rows = reader.read_codes(images.image_id.tolist()), image_lookup.find_rows(images.image_id)
    embeddings = np.stack([reader.read_embedding(image_id) for image_id in images.image_id])
    kinds, aesthetic = pd.Series(images.kind.to_numpy(), rows), reader.concepts.aesthetic.fillna(False).to_numpy(bool)
    results = []
    for seed in range(FIRST_SEED, FIRST_SEED + split_count):
        rng = np.random.default_rng(seed)
        for name, target in generate_splits(images, rng):
            profile, pool = codes[np.flatnonzero(target)].mean(axis=0), codes[np.flatnonzero(~target)]
            centre = embeddings[~target].mean(axis=0)
            scores = {
                "louvre select": TargetScorer.from_profiles(
                    profile, pool.mean(axis=0), np.full(len(profile), True)
                ).compute_scores(pool),
                "--aesthetic-only": TargetScorer.from_profiles(profile, pool.mean(axis=0), aesthetic).compute_scores(
                    pool
                ),
                "cosine of codes": normalize_vectors(pool.toarray()) @ profile,
                "cosine of raw embeddings": normalize_vectors(embeddings[~target]) @ embeddings[target].mean(axis=0),
                "the same, centred": normalize_vectors(embeddings[~target] - centre)
                @ (embeddings[target].mean(axis=0) - centre),
                "random": rng.random(pool.shape[0]),
            }
            for method, score in scores.items():
                ranking = rows[~target][np.argsort(-score, kind="stable")]
                if method == "louvre select":
                    ranking = deduplicate_ranking(image_lookup, ranking, rows[target], top_count).rows
                selected_kinds = kinds[ranking[:top_count]]
                results += [(name, kind, method, selected_kinds.eq(kind).mean()) for kind in ("artwork", "photo")]
    table = pd.DataFrame(results, columns=["target", "share of", "method", "share"])
    table = table[table["share of"].eq("artwork") | table.target.eq("half of photo")]
    summary = table.groupby(["target", "share of", "method"], sort=False).share.agg(["mean", "sem", "min"])
    print(f"The top {top_count}, over {split_count} splits")
    print(summary.sort_index(level=[0, 1], sort_remaining=False).round(3).to_string())


def time_call(name, function):
    wall, cpu = time.perf_counter(), time.process_time()
    result, wall = function(), time.perf_counter() - wall
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name}: {wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU; peak so far {peak_gb:.2f} GB", flush=True)
    return result, wall


def measure_speed(workspace: Workspace, top_count: int) -> None:
    context = workspace._create_context()
    store, dictionary_store = context.store, context.get_dictionary_store()
    manifest, concept_mask = store.read_manifest(), np.full(dictionary_store.record.concepts, True)
    print(f"{manifest.n_images:,} images, {dictionary_store.record.concepts:,} concepts; the top {top_count:,}")
    _, total_time = time_call(
        "select --like artwork, all of it", lambda: select_images(context, "artwork", top_count, (), False)
    )
    records, image_lookup = read_usable_records(store, manifest), ImageLookup(store, manifest)
    artist = records.group[records.kind == "artwork"].iloc[0]
    target = np.isin(np.arange(len(image_lookup)), image_lookup.find_rows(records.image_id[records.kind == "artwork"]))
    del records, image_lookup
    time_call(
        "select --like one artist, all of it", lambda: select_images(context, f"artwork:{artist}", top_count, (), False)
    )
    masks = np.split(np.stack([target, ~target]).astype(np.float32), np.cumsum(list(manifest.shards.values()))[:-1], 1)

    def rank_images(dense):
        """Rank one shard at a time in both modes: the dense codes would not fit in memory."""

        def iterate_codes():
            return (
                codes.toarray() if dense else codes for codes, _ in map(dictionary_store.read_codes, manifest.shards)
            )

        sums = sum((mask @ codes).astype(float) for mask, codes in zip(masks, iterate_codes(), strict=True))
        match = TargetScorer.from_profiles(sums[0] / target.sum(), sums[1] / (~target).sum(), concept_mask)
        scores = np.concatenate([match.compute_scores(codes) for codes in iterate_codes()])
        return np.argsort(-np.where(target, np.nan, scores))[:top_count]

    sparse_ranking, sparse_time = time_call("scores and ranking alone", lambda: rank_images(dense=False))
    dense_ranking, dense_time = time_call("the same in dense numpy", lambda: rank_images(dense=True))
    print(
        f"{len(np.intersect1d(sparse_ranking, dense_ranking)):,} of the {top_count:,} are the same. "
        "Dense scoring takes",
        end=" ",
    )
    print(
        f"{dense_time / sparse_time:.1f} times as long as ours, and {dense_time / total_time:.1f} times all of select."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("workspace")
    parser.add_argument("--splits", type=int, default=50)
    parser.add_argument("--top", type=int)
    arguments = parser.parse_args()
    if arguments.what == "quality":
        measure_quality(Workspace(arguments.workspace), arguments.splits, arguments.top or 300)
    else:
        measure_speed(Workspace(arguments.workspace), arguments.top or 6000)
