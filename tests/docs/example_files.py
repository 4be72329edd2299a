"""The files and directories that the manual's examples name. Each is created when an example first mentions it."""

import os
import shutil
from functools import partial

import pandas as pd
import torch
from PIL import Image, ImageOps

from interp import Workspace
from interp.corpus.catalog import read_catalog
from tests.docs.mock_models import CONCEPT_COUNT, create_unit_rows, save_sparsify
from tests.support import tiny_pipelines

ARTISTS = ["Claude Monet", "Paul Cézanne", "Pierre-Auguste Renoir", "Katsushika Hokusai", "El Greco", "Franz Marc"]
GENERATORS = ["flux.1-dev", "flux.1-krea-dev", "sd-1.5", "sdxl-1.0", "dall-e-2", "dall-e-3"]
PHOTO_GROUPS = ["lifestyle"]


def build_example_collection(sample_directory, output_directory):
    """Copy the sample to `output_directory` at 40 px, under the manual's group names.

    Mirror images double it, so that each kind has enough images for training.
    """
    catalog = read_catalog(sample_directory / "catalog.csv")
    catalog["group"] = catalog.group.map(
        dict(zip(catalog.group.unique(), ARTISTS + GENERATORS + PHOTO_GROUPS, strict=True))
    )
    catalog["movement"] = catalog.movement.replace({"synthetic-painting": "Impressionism"})
    rows = []
    for row in catalog.to_dict("records"):
        (output_directory / row["group"]).mkdir(exist_ok=True)
        with Image.open(sample_directory / row["path"]) as image:
            thumbnail = image.resize((40, 40))
        for suffix, variant in (("a", thumbnail), ("b", ImageOps.mirror(thumbnail))):
            path = f"{row['group']}/{(sample_directory / row['path']).stem}{suffix}.png"
            variant.save(output_directory / path, compress_level=1)
            prompt_columns = {
                key: f"{row[key]} {suffix}" for key in ("prompt_id", "prompt") if row["kind"] == "generated"
            }
            rows.append(row | prompt_columns | {"path": path})
    pd.DataFrame(rows).to_csv(output_directory / "catalog.csv", index=False)
    return output_directory


class ExampleFiles:
    def __init__(self, collection_directory, workspace_directory):
        self._collection, self._workspace = collection_directory, workspace_directory
        self._catalog = read_catalog(collection_directory / "catalog.csv")
        self._factories = {
            **dict.fromkeys(["folder", "pictures", "images"], self.link_collection),
            **dict.fromkeys(["wikiart", "artbench"], self._link_artworks),
            "paintings": partial(self._link_group_directories, ARTISTS),
            **dict.fromkeys(["outputs", "pool"], partial(self._link_group_directories, GENERATORS)),
            **dict.fromkeys(["lifestyle", "imagenet", "random-6000"], partial(self._link_group_images, *PHOTO_GROUPS)),
            **dict.fromkeys(
                ["holiday", "references", "content"], partial(self._link_group_images, *PHOTO_GROUPS, image_count=2)
            ),
            **dict.fromkeys(["laion", "laion-art", "stylebreeder"], partial(self._link_group_images, GENERATORS[0])),
            **{name: partial(self._link_group_images, group) for name, group in zip("abcdef", GENERATORS, strict=True)},
            **dict.fromkeys(["photo.jpg", "new.jpg", "a.jpg", "b.jpg"], self._save_photograph),
            **dict.fromkeys(["MODEL", "models/sd-1.5", "models/released", "models/candidate"], _save_pipeline),
            "photos": partial(self._link_group_directories, PHOTO_GROUPS),
            "out": _copy_baseline_images,
            "new-model": partial(self._link_group_images, *PHOTO_GROUPS),
            "output": _save_checkpoint,
            "samples": self._link_checkpoint_samples,
            "BUNDLE": lambda path: Workspace(workspace_directory).export_dictionary(path),
            "sae.pt": _save_overcomplete_weights,
            "runs/trainer_0": save_sparsify,
            "mine.txt": lambda path: path.write_text("a kettle\na dog on a beach\n"),
        }

    def create_registered_file(self, name, directory):
        """Create `name` in `directory` if it has a factory and does not exist."""
        path = directory / name
        if name in self._factories and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._factories[name](path)

    def copy_finished_workspace(self, path):
        shutil.copytree(self._workspace, path)

    def write_hosted_images(self, directory):
        """Save an image for each catalog row in `directory`, as a user of `generate --hosted` would."""
        for path, source in zip(read_catalog(directory / "catalog.csv").path, self._catalog.path, strict=False):
            ImageOps.flip(Image.open(self._collection / source)).save(directory / path)

    def link_collection(self, path):
        shutil.copytree(self._collection, path, copy_function=os.link)

    def _link_group_directories(self, groups, path):
        for group in groups:
            self._link_group_images(group, path / group)

    def _link_artworks(self, path):
        self._link_group_directories(ARTISTS, path)
        self._catalog[self._catalog.kind == "artwork"].to_csv(path / "catalog.csv", index=False)

    def _link_group_images(self, group, path, image_count=None):
        """Hard-link the first `image_count` images of `group` into `path`, with prompt sidecars if generated."""
        path.mkdir(parents=True, exist_ok=True)
        for row in self._catalog[self._catalog.group == group][:image_count].itertuples():
            file = path / row.path.rpartition("/")[2]
            file.hardlink_to(self._collection / row.path)
            if row.kind == "generated":
                file.with_suffix(".txt").write_text(row.prompt)

    def _link_checkpoint_samples(self, path):
        for step, group in enumerate(GENERATORS[:2]):
            self._link_group_images(group, path / f"checkpoint-{step}")

    def _save_photograph(self, path):
        Image.open(self._collection / self._catalog.path.iloc[-1]).save(path)


def _save_pipeline(path):
    tiny_pipelines.build_stable_diffusion().save_pretrained(path)


def _save_checkpoint(path):
    tiny_pipelines.build_stable_diffusion(seed=1).unet.save_pretrained(path / "checkpoint-500" / "unet")


def _copy_baseline_images(path):
    inputs_directory = path.parent / "study" / "inputs"
    for artist_directory in (inputs_directory / "references").iterdir():
        shutil.copytree(
            inputs_directory / "content", path / artist_directory.name, ignore=shutil.ignore_patterns("*.csv")
        )


def _save_overcomplete_weights(path):
    encoder_weights = {
        "encoder.final_block.0.weight": create_unit_rows(),
        "encoder.final_block.0.bias": torch.ones(CONCEPT_COUNT),
    }
    torch.save(
        encoder_weights | {"dictionary._weights": create_unit_rows(), "dictionary.multiplier": torch.tensor(0.0)}, path
    )
