"""Quality and speed of inversion prototypes: `python benchmarks/prototypes.py WORKSPACE [--stored]`.

It renders every second of the 128 most important concepts, writing nothing into the workspace, and times a stylised
photograph. The other 64 concepts were used for tuning, with another judge.
"""

import argparse
import io
import time

import numpy as np
import timm
import torch
from PIL import Image
from skimage.color import rgb2lab

from interp import Workspace
from interp.corpus.sample import load_photograph
from sae.encoders import PretrainedEncoder, embed_images
from sae.images import crop_centre_square, read_image
from steering.decoders import load_decoder
from steering.prototypes import render_control, render_prototypes
from steering.sphere import render_white_sphere
from steering.styles import StyleProfile
from steering.transfer import steer

JUDGE_MODEL = "hf-hub:timm/resnet50.a1_in1k"
CANDIDATE_COUNT, EXEMPLAR_COUNT = 128, 8
DEGRADATIONS = ((168, 75), (320, 85), (112, 75), (112, 60))
"""Pairs of side length in pixels and JPEG quality."""
MIN_CHROMA = 12
"""The CIELAB chroma of the exemplars' mean colour above which hues are compared."""


def degrade_image(image: Image.Image, side: int, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.resize((side, side), Image.Resampling.BICUBIC).save(file, "JPEG", quality=quality)
    return read_image(file.getvalue())


@torch.inference_mode()
def extract_features(judge: torch.nn.Module, images: list[Image.Image]) -> np.ndarray:
    """Return the spatially averaged activations of three stages of `judge` for each of `images`."""
    pixels = torch.from_numpy(np.stack([np.asarray(crop_centre_square(image, 224)) for image in images])) / 255
    pixels = (pixels - torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN)) / torch.tensor(timm.data.IMAGENET_DEFAULT_STD)
    batches = (judge(batch.permute(0, 3, 1, 2)) for batch in pixels.split(8))
    return torch.cat([torch.cat([stage.mean((2, 3)) for stage in stages], 1) for stages in batches]).numpy()


def compute_match_ranks(spheres: np.ndarray, exemplars: np.ndarray, true_indices: np.ndarray) -> np.ndarray:
    """Return the cosine rank of each sphere's true row in `exemplars`.

    Both arrays are centred, and scaled by the standard deviation of `exemplars`.
    """
    sphere_features, exemplar_features = (
        (features - features.mean(0)) / (exemplars.std(0) + 1e-6) for features in (spheres, exemplars)
    )
    cosines = sphere_features @ (exemplar_features / np.linalg.norm(exemplar_features, axis=1, keepdims=True)).T
    return (cosines >= cosines[np.arange(len(true_indices)), true_indices, None]).sum(1)


def compute_mean_lab(image: Image.Image, box: tuple[float, float, float, float] = (0, 0, 1, 1)) -> np.ndarray:
    region = image.resize((32, 32), box=tuple(np.multiply(box, image.size * 2)))
    return rgb2lab(np.asarray(region)).mean((0, 1))


def report_colour(spheres: list[Image.Image], exemplars: list[list[Image.Image]]) -> None:
    sphere_colours = np.array([compute_mean_lab(sphere, (0.2, 0.2, 0.8, 0.8)) for sphere in spheres])
    expected_colours = np.array(
        [np.mean([compute_mean_lab(image) for image in images], axis=0) for images in exemplars]
    )
    correlations = ", ".join(
        f"{np.corrcoef(actual, expected)[0, 1]:.2f}"
        for actual, expected in zip(sphere_colours.T, expected_colours.T, strict=True)
    )
    print(f"Correlation with the exemplars' L*, a*, b*: {correlations}")
    hues = [colours[:, 1] + 1j * colours[:, 2] for colours in (sphere_colours, expected_colours)]
    errors = np.abs(np.angle(hues[0] / hues[1], deg=True))[np.abs(hues[1]) > MIN_CHROMA]
    print(f"Hue of {len(errors)} colourful concepts: median error {np.median(errors):.0f} degrees", end=", ")
    print(f"{(errors <= 30).sum()} within 30")
    lit_count = sum(
        compute_mean_lab(sphere, (0.22, 0.22, 0.45, 0.45))[0]
        > compute_mean_lab(sphere, (0.55, 0.55, 0.78, 0.78))[0] + 10
        for sphere in spheres
    )
    print(f"Lit side over 10 L* brighter than the shaded side: {lit_count} of {len(spheres)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace")
    parser.add_argument(
        "--stored", action="store_true", help="measure the workspace's own prototypes, and time nothing"
    )
    arguments = parser.parse_args()
    workspace = Workspace(arguments.workspace)
    reader, dictionary = workspace.read(), workspace.dictionary()
    candidates = reader.concepts.nlargest(CANDIDATE_COUNT, "mean_activation")
    indices = np.arange(1, len(candidates), 2)
    concepts, max_activations = candidates.concept.to_numpy()[indices], candidates.max_activation.to_numpy()[indices]
    encoder = PretrainedEncoder(dictionary.space.encoder())
    decoder = load_decoder("inversion", encoder, dictionary.decoder_bias)
    if arguments.stored:
        spheres = [read_image(reader.read_prototype(concept)) for concept in concepts]
    else:
        start, cpu = time.perf_counter(), time.process_time()
        spheres = [
            read_image(prototype.webp)
            for prototype in render_prototypes(decoder, encoder, dictionary, concepts, max_activations)
        ]
        wall_seconds, cpu = (
            (end_time - start_time) / len(spheres)
            for end_time, start_time in ((time.perf_counter(), start), (time.process_time(), cpu))
        )
        print(f"A prototype: {wall_seconds:.2f} s, {cpu:.2f} s of CPU, on {torch.get_num_threads()} threads")
        style = StyleProfile(dictionary=dictionary.id).with_weights(
            dict(zip(concepts[:8], max_activations[:8], strict=True))
        )
        for size in (512, 256):
            start = time.perf_counter()
            steer(decoder, encoder, dictionary, load_photograph("astronaut").resize((size, size)), style)
            print(f"A photograph at {size} px: {time.perf_counter() - start:.1f} s")

    images = [read_image(render_control(decoder, encoder, dictionary).webp), *spheres]
    stored_control, lossless_control = dictionary.compute_preactivations(
        embed_images(encoder, [images[0], render_white_sphere(images[0].width)])
    )
    for degradation in (None, *DEGRADATIONS):
        degraded_images = [degrade_image(image, *degradation) if degradation else image for image in images]
        preactivations = dictionary.compute_preactivations(embed_images(encoder, degraded_images))
        hit_counts = [
            ((preactivations[1:] - origin).argmax(1) == concepts).sum()
            for origin in (stored_control, preactivations[0], lossless_control)
        ]
        description = "{} px, JPEG quality {}".format(*degradation) if degradation else "As stored"
        print(f"{description}: rises most in {hit_counts[0]} of {len(concepts)}", end=" ")
        print(
            f"({hit_counts[1]} if the control is treated alike, "
            f"{hit_counts[2]} against a sphere that was never compressed)"
        )

    exemplars = [
        [read_image(reader.read_thumbnail(key)) for key in reader.top_ids(concept, EXEMPLAR_COUNT)]
        for concept in candidates.concept
    ]
    judge = timm.create_model(JUDGE_MODEL, pretrained=True, features_only=True, out_indices=(1, 2, 3)).eval()
    ranks = compute_match_ranks(
        extract_features(judge, spheres),
        np.stack([extract_features(judge, exemplar_images).mean(0) for exemplar_images in exemplars]),
        indices,
    )
    for max_rank in (1, 5):
        print(
            f"Own exemplars in the judge's best {max_rank} of {len(candidates)}: "
            f"{(ranks <= max_rank).sum()} of {len(ranks)}",
            end="",
        )
        print(f" (chance: {max_rank / len(candidates):.1%})")
    report_colour(spheres, [exemplars[index] for index in indices])


if __name__ == "__main__":
    main()
