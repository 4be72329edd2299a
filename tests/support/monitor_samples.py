"""Checkpoints as directories of samples, for the monitor's tests."""

import shutil

import pandas as pd

from interp.corpus.catalog import read_catalog


def list_generators(sample_directory):
    catalog = read_catalog(sample_directory / "catalog.csv")
    return sorted(set(catalog.group[catalog.kind == "generated"]))


def copy_generator_samples(sample_directory, generator, directory):
    """Copy the images and prompts of `generator` from `sample_directory` into `directory`."""
    rows = read_catalog(sample_directory / "catalog.csv").query("group == @generator")
    directory.mkdir(parents=True)
    names = [f"{index:02}.{path.rpartition('.')[2]}" for index, path in enumerate(rows.path)]
    for path, name in zip(rows.path, names, strict=True):
        shutil.copy(sample_directory / path, directory / name)
    rows.assign(path=names)[["path", "prompt_id", "prompt", "seed"]].to_csv(directory / "catalog.csv", index=False)
    return directory


def build_checkpoint_series(sample_directory, directory):
    """Create three checkpoints in `directory`: steps 0 and 20 are identical, and step 100 is another generator."""
    first_generator, *_, last_generator = list_generators(sample_directory)
    for step, generator in ((0, first_generator), (20, first_generator), (100, last_generator)):
        copy_generator_samples(sample_directory, generator, directory / f"checkpoint-{step}")
    return directory


def list_sample_files(directory):
    return [directory / name for name in pd.read_csv(directory / "catalog.csv").path]


def edit_catalog(directory, **columns):
    pd.read_csv(directory / "catalog.csv").assign(**columns).to_csv(directory / "catalog.csv", index=False)
