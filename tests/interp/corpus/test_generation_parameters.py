import io
import json
import zlib

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngInfo

from interp.corpus.catalog import CATALOG_COLUMNS, read_catalog
from interp.corpus.catalog_template import write_catalog_template
from interp.corpus.metadata.generation_parameters import fill_from_generation_parameters, parse_generation_parameters
from interp.tabular.tables import TABLE_SUFFIXES
from sae.errors import UserError

EXPECTED_PARAMETERS = {"prompt": "a duck, 鴨", "seed": "42", "model": "sdxl", "negative_prompt": "blur"}


def format_web_ui_parameters(prompt="a duck,\n鴨", model="sdxl", seed=42):
    return f"{prompt}\nNegative prompt: blur\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: {seed}, Model: {model}"


def encode_blank_image(image_format, **options):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, image_format, **options)
    return buffer.getvalue()


def create_png(**texts):
    png_info = PngInfo()
    for key, text in texts.items():
        png_info.add_text(key, text if isinstance(text, str) else json.dumps(text))
    return encode_blank_image("PNG", pnginfo=png_info)


def create_image_with_exif_comment(image_format, comment):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9286] = comment
    return encode_blank_image(image_format, exif=exif.tobytes())


def create_png_with_trailing_chunk(chunk_type, body):
    base_png = create_png()
    return (
        base_png[:-12]
        + len(body).to_bytes(4)
        + chunk_type
        + body
        + zlib.crc32(chunk_type + body).to_bytes(4)
        + base_png[-12:]
    )


def parse_parameters(data):
    return json.loads(parse_generation_parameters(data) or "null")


def create_graph(**nodes):
    return {key: {"class_type": inputs.pop("type", "Node"), "inputs": inputs} for key, inputs in nodes.items()}


def create_sampler_node(**overrides):
    return {
        "seed": 42,
        "model": ["m", 0],
        "positive": ["p", 0],
        "negative": ["n", 0],
        "latent_image": ["e", 0],
    } | overrides


def create_basic_graph(**overrides):
    nodes = {
        "s": create_sampler_node(),
        "m": {"ckpt_name": "XL\\sdxl.safetensors"},
        "p": {"text": "a duck, 鴨"},
        "n": {"text": "blur"},
    }
    return create_graph(**nodes | overrides)


@pytest.fixture(autouse=True)
def pixel_decoding_guard(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("Pixels were decoded."))


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF"])
@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le"])
def test_parse_web_ui_exif_comment_in_either_byte_order(image_format, encoding):
    assert (
        parse_parameters(
            create_image_with_exif_comment(image_format, b"UNICODE\0" + format_web_ui_parameters().encode(encoding))
        )
        == EXPECTED_PARAMETERS
    )


def test_parse_png_text_before_or_after_pixel_data():
    assert parse_parameters(create_png(parameters=format_web_ui_parameters())) == EXPECTED_PARAMETERS
    assert (
        parse_parameters(
            create_png_with_trailing_chunk(b"iTXt", b"parameters" + bytes(5) + format_web_ui_parameters().encode())
        )
        == EXPECTED_PARAMETERS
    )


def test_parse_consecutive_jpegs_returns_each_prompt():
    files = [
        create_image_with_exif_comment(
            "JPEG", b"UNICODE\0" + format_web_ui_parameters(f"duck {index}").encode("utf-16-be")
        )
        for index in range(20)
    ]
    assert [parse_parameters(file)["prompt"] for file in files] == [f"duck {index}" for index in range(20)]


def test_parse_prompt_with_lora_tags_strips_them():
    assert parse_parameters(
        create_png(parameters=format_web_ui_parameters("a duck, <lora:ink:0.8> 鴨, <lora:blot:1>"))
    ) == EXPECTED_PARAMETERS | {"loras": "blot + ink"}


@pytest.mark.parametrize("is_newer_version", [False, True])
def test_parse_invokeai_metadata_in_either_version(is_newer_version):
    metadata = {"positive_prompt": "a duck, 鴨", "negative_prompt": "blur", "seed": 42}
    if is_newer_version:
        metadata |= {"model": {"name": "sdxl"}, "loras": [{"model": {"name": "ink"}}]}
    else:
        metadata |= {"model": {"model_name": "sdxl"}, "loras": [{"lora": {"model_name": "ink"}}], "scheduler": "euler"}
    assert parse_parameters(create_png(invokeai_metadata=metadata)) == EXPECTED_PARAMETERS | {"loras": "ink"}


def test_parse_fooocus_and_novelai_metadata():
    fooocus_metadata = {
        "prompt": EXPECTED_PARAMETERS["prompt"],
        "negative_prompt": "blur",
        "seed": "42",
        "sampler": "euler",
    }
    fooocus_metadata |= {"base_model": "sdxl", "base_model_hash": "0", "loras": [["ink", 0.1, "0"]]}
    assert parse_parameters(create_png(parameters=fooocus_metadata)) == EXPECTED_PARAMETERS | {"loras": "ink"}
    comment = {"sampler": "k_euler", "seed": 42, "uc": "blur"}
    assert (
        parse_parameters(create_png(Description=EXPECTED_PARAMETERS["prompt"], Source="sdxl C1E1DE52", Comment=comment))
        == EXPECTED_PARAMETERS
    )


def test_parse_comfyui_graph_in_png_and_webp():
    exif = Image.Exif()
    exif[0x0110] = "prompt:" + json.dumps(create_basic_graph())
    assert (
        parse_parameters(create_png(prompt=create_basic_graph()))
        == parse_parameters(encode_blank_image("WEBP", exif=exif))
        == EXPECTED_PARAMETERS
    )


def test_parse_comfyui_graph_with_controlnet_separates_prompts():
    conditioning_inputs = {"positive": ["p", 0], "negative": ["n", 0]}
    assert (
        parse_parameters(
            create_png(
                prompt=create_basic_graph(
                    c=conditioning_inputs, s=create_sampler_node(positive=["c", 0], negative=["c", 1])
                )
            )
        )
        == EXPECTED_PARAMETERS
    )


def test_parse_comfyui_flux_graph_returns_all_parameters():
    nodes = create_graph(
        s={"noise": ["r", 0], "guider": ["g", 0], "latent_image": ["e", 0]},
        r={"noise_seed": 2**64 - 1},
        g={"model": ["l", 0], "conditioning": ["f", 0]},
        f={"guidance": 3.5, "conditioning": ["p", 0]},
        p={"text": ["t", 0]},
        t={"value": "a duck"},
        l={"lora_name": "ink.safetensors", "model": ["u", 0]},
        u={"unet_name": "flux1-dev.sft"},
    )
    assert parse_parameters(create_png(prompt=nodes)) == {
        "prompt": "a duck",
        "seed": str(2**64 - 1),
        "model": "flux1-dev",
        "loras": "ink",
    }


def test_parse_comfyui_graph_omits_ambiguous_parameters():
    extra_nodes = {"o": {"ckpt_name": "other.ckpt"}}
    assert (
        parse_parameters(
            create_png(
                prompt=create_basic_graph(
                    **extra_nodes, t=create_sampler_node(model=["o", 0], seed=1, latent_image=["s", 0])
                )
            )
        )
        == EXPECTED_PARAMETERS
    )
    assert "model" not in parse_parameters(
        create_png(prompt=create_basic_graph(**extra_nodes, t=create_sampler_node(model=["o", 0])))
    )
    assert "prompt" not in parse_parameters(
        create_png(prompt=create_basic_graph(p={"text": ["j", 0]}, j={"text": "a {duck|cat}", "seed": 1}))
    )
    assert "negative_prompt" not in parse_parameters(
        create_png(prompt=create_basic_graph(n={"type": "ConditioningZeroOut", "conditioning": ["p", 0]}))
    )
    assert "model" not in parse_parameters(create_png(prompt=create_basic_graph(m={"model": ["m", 0]})))


def test_parse_comfyui_graph_with_unknown_nodes_falls_back_to_sd_parsers():
    complete_sampler = create_sampler_node(steps=20, cfg=7, sampler_name="euler")
    loader = {"ckpt_name": "sdxl", "positive": EXPECTED_PARAMETERS["prompt"], "negative": "blur", "lora_name": "None"}
    assert (
        parse_parameters(
            create_png(prompt=create_graph(s=complete_sampler | {"positive": ["m", 1], "negative": ["m", 2]}, m=loader))
        )
        == EXPECTED_PARAMETERS
    )
    switched_sampler = complete_sampler | {"positive": ["w", 0]}
    assert (
        parse_parameters(create_png(prompt=create_basic_graph(s=dict(switched_sampler), w={"any_01": ["p", 0]})))
        == EXPECTED_PARAMETERS
    )
    switch_nodes = {"w": {"any_01": ["p", 0], "any_02": ["q", 0]}, "q": {"text": "a cat"}}
    assert "prompt" not in parse_parameters(
        create_png(prompt=create_basic_graph(s=dict(switched_sampler), **switch_nodes))
    )
    seedless_sampler = {name: value for name, value in complete_sampler.items() if name != "seed"}
    assert (
        parse_parameters(create_png(prompt=create_basic_graph(s=seedless_sampler))) | {"seed": "42"}
        == EXPECTED_PARAMETERS
    )


def test_parse_comfyui_graph_ignores_disabled_loras():
    slots = {"lora_1": {"on": True, "lora": "ink.safetensors"}, "lora_2": {"on": False, "lora": "oil"}}
    loaders = {"l": {"model": ["k", 0], **slots}, "k": {"model": ["m", 0], "lora_name": "wax", "strength_model": 0}}
    assert parse_parameters(
        create_png(prompt=create_basic_graph(s=create_sampler_node(model=["l", 0]), **loaders))
    ) == EXPECTED_PARAMETERS | {"loras": "ink"}


def test_parse_file_without_valid_metadata_returns_none():
    for data in (
        b"",
        encode_blank_image("JPEG"),
        encode_blank_image("GIF"),
        create_png(Comment="Created with GIMP", prompt="a duck"),
        create_png(prompt=create_graph(load={"image": "photo.jpg"}, save={"images": ["load", 0]})),
        create_png(parameters="Postprocess upscale by: 4, Postprocess upscaler: Lanczos"),
        create_image_with_exif_comment("JPEG", b"ASCII\0\0\0Steps: up to the church"),
        create_png(parameters=format_web_ui_parameters("duck " * 10_000)),
        create_png(prompt="[" * 100_000),
        create_png_with_trailing_chunk(b"zTXt", b"parameters\0\0" + zlib.compress(bytes(10**7))),
    ):
        assert parse_generation_parameters(data) is None


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    image_format=st.sampled_from(["PNG", "JPEG", "WEBP"]),
    offset_fraction=st.floats(0, 1),
    replacement_bytes=st.binary(max_size=4),
    truncate=st.booleans(),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_parse_corrupt_file_does_not_raise(image_format, offset_fraction, replacement_bytes, truncate):
    data = (
        create_png(prompt=create_basic_graph())
        if image_format == "PNG"
        else create_image_with_exif_comment(image_format, b"UNICODE\0" + format_web_ui_parameters().encode("utf-16-be"))
    )
    offset = int(offset_fraction * len(data))
    parameters = (
        parse_parameters(
            data[:offset] + replacement_bytes + (b"" if truncate else data[offset + len(replacement_bytes) :])
        )
        or {}
    )
    assert all(text.encode() for text in parameters.values())


def test_parse_prompt_with_lone_surrogate_drops_it():
    assert parse_parameters(create_png(prompt=create_basic_graph(p={"text": "a \ud83d duck"})))["prompt"] == "a duck"


def fill_records(models, kind=None, group=True, **cells):
    records = pd.DataFrame({"path": list(models), **cells}).reindex(columns=list(CATALOG_COLUMNS)).astype("str")
    records["generation"] = [
        model and parse_generation_parameters(create_png(parameters=format_web_ui_parameters(model=model)))
        for model in models.values()
    ]
    return fill_from_generation_parameters(records, "/data", kind=kind, group=group).fillna("")


def test_fill_groups_by_model_in_mixed_or_default_directories():
    models = {"cfg3/a": "x", "cfg7/a": "x", "mix/a": "x", "mix/b": "y", "mix/c": None, "2024-05-01/a": "x"}
    assert fill_records(models).group.tolist() == ["", "", "x", "y", "", "x"]
    assert fill_records(models).kind.tolist() == ["generated"] * 4 + ["", "generated"]
    assert set(fill_records(models, group=False).group) == {""}


def test_fill_keeps_catalog_cells_and_source_kind():
    models = {"output/a": "x", "output/b": "x"}
    records = fill_records(models, prompt=["mine", None], seed=[None, "1"])
    assert (records.prompt.tolist(), records.seed.tolist()) == (["mine", EXPECTED_PARAMETERS["prompt"]], ["42", "1"])
    assert fill_records(models, kind="artwork")[["kind", "group", "prompt"]].eq("").all(axis=None)


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_write_catalog_template_prefills_generation_parameters(tmp_path, suffix):
    (tmp_path / "a.png").write_bytes(create_png(parameters=format_web_ui_parameters("=a duck", "x")))
    (tmp_path / "b.jpg").write_bytes(
        create_image_with_exif_comment(
            "JPEG", b"UNICODE\0" + format_web_ui_parameters("b", "y", 2**60).encode("utf-16-be")
        )
    )
    (tmp_path / "c.png").write_bytes(create_png())
    write_catalog_template(tmp_path, tmp_path / f"catalog{suffix}", None)
    assert read_catalog(tmp_path / f"catalog{suffix}")[["kind", "group", "prompt", "seed"]].fillna(
        ""
    ).values.tolist() == [
        ["generated", "x", "=a duck", "42"],
        ["generated", "y", "b", "" if suffix in (".csv", ".tsv") else str(2**60)],
        ["", tmp_path.name, "", ""],
    ]
    with (tmp_path / f"catalog{suffix}").open("ab") as file:
        file.write(b"\n")
    with pytest.raises(UserError, match=f"catalog{suffix}"):
        write_catalog_template(tmp_path, None, None)
