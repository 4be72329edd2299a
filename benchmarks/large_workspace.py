"""A synthetic workspace of any size, for timing the dashboards. Its values are random.

python benchmarks/large_workspace.py SMALL LARGE [--images 1000000] [--concepts 20480]

Shards, records, codes and labels are written directly, and the real jobs then index and profile them. Thumbnails and
prototypes are sampled from the complete workspace SMALL, so that pages load images of the same file size.
"""

import argparse
import os
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from interp import Workspace
from interp.autointerp.lexicon import TERMS
from interp.corpus.catalog import CATALOG_COLUMNS
from interp.exemplars.indexing import iter_live_codes
from interp.profiles.inputs import hash_profile_inputs
from interp.profiles.tables import compute_profile_tables
from interp.progress import Progress
from interp.runtime.context import Context
from interp.workspace.dictionaries import DictionaryRecord, DictionaryStore
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.manifest import Source
from interp.workspace.scores import Score, ScoreStore
from interp.workspace.store import Store
from sae.dictionary import Dictionary
from sae.space import Space

SHARD_SIZE, K, DIM, SOURCE = 4096, 32, 128, "/synthetic"
ARTIST_COUNT, ALBUM_COUNT, GENERATOR_COUNT, SEED_COUNT = 600, 5, 25, 4
rng = np.random.default_rng(0)


def build_records_table(row_count: int) -> pd.DataFrame:
    """Return `row_count` records: 30% artworks, 50% photographs and 20% generated from one prompt set."""
    indices = np.arange(row_count)
    kind = np.searchsorted([0.3 * row_count, 0.8 * row_count], indices, side="right")
    counts = np.array([ARTIST_COUNT, ALBUM_COUNT, GENERATOR_COUNT])
    group_index = (indices - np.array([0, 0.3 * row_count, 0.8 * row_count])[kind]) // (
        np.array([0.3, 0.5, 0.2]) * row_count / counts
    )[kind]
    group_index = pd.Series(group_index.astype(int))
    group = pd.Series(np.array(["Artist ", "Album ", "generator-"])[kind]) + group_index.astype("str")
    prompt = (
        pd.Series(indices // SEED_COUNT % max(row_count // 5 // GENERATOR_COUNT // SEED_COUNT, 1))
        .astype("str")
        .where(kind == 2)
    )
    table = pd.DataFrame(
        {
            "path": group + "/a-picture-with-a-name-of-the-usual-length-" + pd.Series(indices).astype("str") + ".jpg",
            "kind": np.array(["artwork", "photo", "generated"])[kind],
            "group": group,
            "movement": ("Movement " + (group_index % 20).astype("str")).where(kind == 0),
            "family": ("Family " + (group_index % 6).astype("str")).where(kind == 2),
            "release_date": (2022 + group_index % 5).astype("str").where(kind == 2),
            "prompt_set": pd.Series("bank", indices).where(kind == 2),
            "prompt_id": "p" + prompt,
            "prompt": "A quiet harbour at dusk with fishing boats, wet stone and lanterns, in view number " + prompt,
        }
    ).reindex(columns=list(CATALOG_COLUMNS))
    image_ids = np.frombuffer(rng.bytes(16 * row_count).hex().encode(), "S32")
    return table.astype("str").assign(status="ok", offline=False, image_id=pd.Series(image_ids.astype(str)))


def sample_codes(groups: np.ndarray, concept_count: int) -> sparse.csr_array:
    """Return codes in which a few concepts are active in a third of the images and most are rare.

    A quarter of each image's concepts depend on its entry in `groups`.
    """
    concepts = (concept_count * rng.random((len(groups), K)) ** 2.2).astype(np.int32)
    concepts[:, : K // 4] = (groups[:, None] * 31 + rng.geometric(0.1, (len(groups), K // 4))) % concept_count
    values = (0.5 + rng.exponential(size=concepts.size)).astype(np.float32)
    row_offsets = np.arange(0, concepts.size + 1, K)
    codes = sparse.csr_array((values, concepts.ravel(), row_offsets), (len(groups), concept_count))
    codes.sum_duplicates()
    return codes


def write_images(
    store: Store, dictionary_store: DictionaryStore, records: pd.DataFrame, thumbnails: list[bytes]
) -> None:
    groups, lengths = records.group.factorize()[0], np.array([len(thumbnail) for thumbnail in thumbnails])
    shards = {f"{start:016x}": min(SHARD_SIZE, len(records) - start) for start in range(0, len(records), SHARD_SIZE)}
    thumbnails_path = store.root / "shards/pool.npy"
    thumbnails_path.parent.mkdir()
    np.save(thumbnails_path, np.frombuffer(b"".join(thumbnails), np.uint8))
    for name, row_count in shards.items():
        rows, shard = slice(int(name, 16), int(name, 16) + row_count), store.get_shard(name)
        codes, thumbnail_indices = (
            sample_codes(groups[rows], dictionary_store.record.concepts),
            rng.integers(len(thumbnails), size=row_count),
        )
        images = pd.DataFrame({"image_id": records.image_id[rows], "width": 512, "height": 512, "format": "JPEG"})
        shard.images.write(
            images.assign(
                perceptual_hash=rng.integers(-(2**63), 2**63 - 1, row_count),
                thumbnail_start=(lengths.cumsum() - lengths)[thumbnail_indices],
                thumbnail_length=lengths[thumbnail_indices],
            )
        )
        os.link(thumbnails_path, thumbnails_path.with_name(f"{name}.thumbnails.npy"))
        np.save(shard.embeddings_path, dictionary_store.dictionary.decode(codes).astype(np.float16))
        dictionary_store.write_codes(name, codes, np.zeros(row_count, np.float32))
    thumbnails_path.unlink()
    store.get_records_table(SOURCE).write(records)
    with store.update_manifest() as manifest:
        manifest.sources = {SOURCE: Source(complete=True, records="synthetic", n_records=len(records))}
        manifest.shards, manifest.n_images, manifest.dictionary = shards, len(records), dictionary_store.id
        manifest.space = dictionary_store.dictionary.space


def write_profiles(store: Store, dictionary_store: DictionaryStore, records: pd.DataFrame) -> None:
    """Write profiles with random deviations: the exact tests would dominate the build time."""
    manifest, concept_count = store.read_manifest(), dictionary_store.record.concepts
    unprompted_records = records.assign(prompt=None, prompt_id=None)
    profiles, empty_deviations = compute_profile_tables(
        unprompted_records, iter_live_codes(store, manifest, dictionary_store), concept_count, 0.6, 5.0
    )
    cohort = profiles[profiles.kind == "generated"].assign(cohort="bank")
    z = rng.normal(size=len(cohort))
    deviations = cohort.assign(z=z, effect=z / 9, ci_low=z / 9 - 0.2, ci_high=z / 9 + 0.2, q=np.exp(-(z**2) / 2))
    inputs = hash_profile_inputs(Context(store, {}, None, Progress()), manifest)
    dictionary_store.deviations.write(deviations.reindex(columns=empty_deviations.columns), inputs)
    dictionary_store.profiles.write(pd.concat([profiles, cohort]), inputs)


def write_labels(dictionary_store: DictionaryStore, prototypes: list[bytes]) -> None:
    concepts = range(dictionary_store.record.concepts)
    terms = [TERMS[index] for index in rng.integers(len(TERMS), size=len(concepts))]
    labels = [
        Label(concept, f"{term.name} {concept}", term.category, term.subcategory, term.aesthetic, term.cues[:3], 0.5)
        for concept, term in enumerate(terms)
    ]
    dictionary_store.label_store.add_entries(LabelEntry(label, "synthetic", []) for label in labels)
    default_fields = dict.fromkeys(Score._fields) | {"judge": "synthetic", "activating": (), "inactive": ()}
    scores = zip(labels, rng.uniform(0.55, 1, len(labels)), strict=True)
    ScoreStore(dictionary_store).add_scores(
        Score(**default_fields | {"concept": label.concept, "name": label.name, "score": score, "top_score": score})
        for label, score in scores
    )
    dictionary_store.get_prototype_path(0).parent.mkdir()
    for concept, prototype in zip(concepts, cycle(prototypes)):
        dictionary_store.get_prototype_path(concept).write_bytes(prototype)
    dictionary_store.prototypes.write(pd.DataFrame({"concept": concepts, "decoder": "inversion", "rise_rank": 1}))


def build_large_workspace(
    source_path: Path, output_path: Path, image_count: int = 1_000_000, concept_count: int = 20_480
) -> None:
    source, store = Workspace(source_path).read(), Store(output_path)
    store.create(Store(source_path).read_manifest().settings)
    centres = rng.normal(size=(concept_count // 80, DIM))
    decoder = centres[rng.integers(len(centres), size=concept_count)] + rng.normal(size=(concept_count, DIM))
    decoder = (decoder / np.linalg.norm(decoder, axis=1, keepdims=True)).astype(np.float32)
    zeros, space = np.zeros(concept_count, np.float32), Space("synthetic", DIM, "transformers")
    dictionary = Dictionary(space, decoder, zeros, decoder, np.zeros(DIM, np.float32), zeros + 0.5)
    dictionary_store = store.get_dictionary_store(dictionary.id)
    dictionary_store.write_dictionary(dictionary, DictionaryRecord(concepts=concept_count))
    dictionary_store.curve.write(source.curve)
    records = build_records_table(image_count)
    write_images(
        store, dictionary_store, records, [source.read_thumbnail(key) or b"" for key in source.images.image_id[:4000]]
    )
    Workspace(output_path).index()
    write_profiles(store, dictionary_store, records)
    write_labels(
        dictionary_store,
        [source.read_prototype(key) or b"" for key in source.concepts.dropna(subset="prototype").concept],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("small", type=Path)
    parser.add_argument("large", type=Path)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--concepts", type=int, default=20_480)
    build_large_workspace(*vars(parser.parse_args()).values())
