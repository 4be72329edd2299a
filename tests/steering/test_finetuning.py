import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load, save_file

from sae.errors import DivergenceError, ModelUnavailableError, UserError
from steering.denoiser import Denoiser
from steering.finetuning import TrainingExamples, Tuner, select_batch_rows
from steering.lora import ADAPTER_FILE_NAME, load_adapter, serialize_adapter
from steering.profile_loss import ProfileLoss
from steering.tuning_recipe import TuningRecipe
from tests.support import tiny_pipelines

IMAGES = list(map(Image.fromarray, np.random.default_rng(0).integers(256, size=(5, 20, 24, 3), dtype=np.uint8)))
CAPTIONS = ["a", "b c", "", "d", "e"]


def make_pipeline(prediction_type="epsilon"):
    pipeline = tiny_pipelines.build_stable_diffusion()
    pipeline.scheduler.register_to_config(prediction_type=prediction_type)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def make_xl_pipeline():
    base_pipeline = make_pipeline()
    xl_options = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2, "cross_attention_dim": 16}
    unet = diffusers.UNet2DConditionModel.from_config(
        base_pipeline.unet.config, projection_class_embeddings_input_dim=8 + 6 * 2, **xl_options
    )
    base_pipeline.text_encoder.config.projection_dim = 8
    second_text_encoder = transformers.CLIPTextModelWithProjection(base_pipeline.text_encoder.config)
    components = (
        base_pipeline.vae,
        base_pipeline.text_encoder,
        second_text_encoder,
        base_pipeline.tokenizer,
        base_pipeline.tokenizer,
        unet,
        base_pipeline.scheduler,
    )
    return diffusers.StableDiffusionXLPipeline(*components, add_watermarker=False)


def generate_image(pipeline):
    return pipeline("a cat", num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="np").images


@pytest.fixture
def tuner_factory(clip_encoder, colour_concepts):
    def make_tuner(pipeline=None, save_memory=False, **recipe):
        denoiser = Denoiser(pipeline or make_pipeline())
        examples = TrainingExamples([denoiser.encode_image(image) for image in IMAGES], CAPTIONS)
        loss = ProfileLoss(clip_encoder, colour_concepts[0], colour_concepts[1] * [1, 0, 0])
        recipe = TuningRecipe(**{"batch_size": 3, "learning_rate": 0.02, "rank": 2, "weight": 1} | recipe)
        return Tuner(denoiser, examples, recipe, loss, save_memory=save_memory)

    return make_tuner


def train_and_serialize(tuner, steps):
    for _ in range(steps):
        tuner.step()
    return tuner.serialize_state()


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_predict_loss_and_clean_latents_match_diffusers_scheduler(prediction_type):
    pipeline = make_pipeline(prediction_type)
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction_type, clip_sample=False)
    latents, noise = torch.randn(2, 2, 4, 8, 8)
    timesteps = torch.tensor([3, 600])
    prediction = Denoiser(pipeline).compute_prediction(latents, noise, timesteps, ["a", "b c"])
    tokens = pipeline.tokenizer(["a", "b c"], padding="max_length", return_tensors="pt").input_ids
    noisy_latents = scheduler.add_noise(latents, noise, timesteps)
    output = pipeline.unet(noisy_latents, timesteps, pipeline.text_encoder(tokens)[0]).sample
    target = noise if prediction_type == "epsilon" else scheduler.get_velocity(latents, noise, timesteps)
    clean_latents = [
        scheduler.step(*row).pred_original_sample for row in zip(output, timesteps, noisy_latents, strict=True)
    ]
    torch.testing.assert_close(prediction.loss, (output - target).square().mean())
    torch.testing.assert_close(prediction.clean_latents, torch.stack(clean_latents))


def test_denoiser_latent_scaling_matches_pipeline():
    pipeline, image = make_pipeline(), IMAGES[0].crop((0, 0, 16, 16))
    denoiser = Denoiser(pipeline)
    expected = pipeline.vae.encode(pipeline.image_processor.preprocess(image)).latent_dist.mean * 0.18215
    torch.testing.assert_close(torch.tensor(denoiser.encode_image(image)[:1]).float(), expected, atol=1e-3, rtol=0)
    options = {"num_inference_steps": 1, "prompt": "a"}
    latents, pixels = (
        pipeline(generator=torch.Generator().manual_seed(0), output_type=output_type, **options).images
        for output_type in ("latent", "pt")
    )
    torch.testing.assert_close(denoiser.decode_latents(latents).clamp(0, 1), pixels)


def test_denoiser_with_xl_matches_pipeline_conditioning():
    pipeline, calls = make_xl_pipeline(), []
    pipeline.unet.register_forward_pre_hook(lambda _, __, keywords: calls.append(keywords), with_kwargs=True)
    Denoiser(pipeline).compute_prediction(*torch.randn(2, 1, 4, 8, 8), torch.tensor([5]), ["a b"])
    pipeline("a b", num_inference_steps=1, guidance_scale=1)
    for name in ("encoder_hidden_states", "added_cond_kwargs"):
        torch.testing.assert_close(calls[0][name], calls[1][name], check_dtype=False)


@pytest.mark.parametrize("build_pipeline", [make_pipeline, make_xl_pipeline])
def test_serialized_adapter_with_any_alpha_gives_same_image_in_diffusers(tuner_factory, tmp_path, build_pipeline):
    trained_pipeline, stock_pipeline = build_pipeline(), build_pipeline()
    baseline = generate_image(stock_pipeline)
    tuner = tuner_factory(trained_pipeline, alpha=7)
    np.testing.assert_allclose(generate_image(trained_pipeline), baseline, atol=1e-5)
    train_and_serialize(tuner, 2)
    (tmp_path / ADAPTER_FILE_NAME).write_bytes(serialize_adapter(trained_pipeline.unet))
    stock_pipeline.load_lora_weights(tmp_path)
    assert np.abs(generate_image(trained_pipeline) - baseline).max() > 0.01
    np.testing.assert_allclose(generate_image(stock_pipeline), generate_image(trained_pipeline), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tuner_resumed_matches_uninterrupted_run(tuner_factory, dtype):
    uninterrupted_tuner, resumed_tuner = (
        tuner_factory(make_pipeline().to(dtype=dtype), profile_noise=1) for _ in range(2)
    )
    resumed_tuner.resume(train_and_serialize(uninterrupted_tuner, 2))
    torch.manual_seed(123)
    assert train_and_serialize(resumed_tuner, 2) == train_and_serialize(uninterrupted_tuner, 2)
    trained_weights = [
        tensor
        for name, tensor in load(uninterrupted_tuner.serialize_state()).items()
        if name.startswith("weights/") and "lora_B" in name
    ]
    assert {tensor.dtype for tensor in trained_weights} == {torch.float32}
    assert any(tensor.any() for tensor in trained_weights)


def test_tuner_with_save_memory_gives_same_state(tuner_factory):
    assert train_and_serialize(tuner_factory(save_memory=True), 2) == train_and_serialize(tuner_factory(), 2)


def test_tuner_with_profile_weight_changes_adapter_but_not_data(tuner_factory):
    unweighted_tuner, weighted_tuner = tuner_factory(weight=0, accumulate=2), tuner_factory(weight=1, accumulate=2)
    assert unweighted_tuner.step().diffusion == weighted_tuner.step().diffusion
    assert np.isnan(unweighted_tuner.history[0].profile)
    assert weighted_tuner.history[0].profile > 0
    assert unweighted_tuner.step().diffusion != weighted_tuner.step().diffusion


def test_tuner_with_profile_loss_moves_new_samples_towards_target(tuner_factory, clip_encoder, colour_concepts):
    loss = ProfileLoss(clip_encoder, colour_concepts[0], colour_concepts[1] * [1, 0, 0]).eval()

    def measure_distance(weight):
        train_and_serialize(
            tuner_factory(pipeline := make_pipeline("v_prediction"), weight=weight, batch_size=4, profile_batch=4), 8
        )
        options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
        return loss(pipeline(["f"] * 16, generator=torch.Generator().manual_seed(0), **options).images).item()

    assert measure_distance(100) < measure_distance(0)


def test_select_batch_rows_covers_each_epoch_in_new_order():
    rows = [row for batch in range(10) for row in select_batch_rows(15, 3, batch, seed=0)]
    assert sorted(rows[:15]) == sorted(rows[15:]) == list(range(15))
    assert rows[:15] != rows[15:]


def test_tuner_with_non_finite_values_raises_before_update(tuner_factory):
    pipeline = make_pipeline()
    tuner = tuner_factory(pipeline)
    pipeline.vae.decoder.conv_out.weight.fill_(torch.nan)
    baseline = tuner.serialize_state()
    with pytest.raises(DivergenceError, match="Step 1 gave numbers that are not finite"):
        tuner.step()
    assert tuner.serialize_state() == baseline


@pytest.mark.parametrize(
    ("modify_pipeline", "message"),
    [
        (lambda model: model.scheduler.register_to_config(prediction_type="sample"), "it predicts 'sample'"),
        (lambda model: setattr(model, "scheduler", diffusers.EDMEulerScheduler()), "no discrete noise schedule"),
        (lambda model: model.unet.register_to_config(in_channels=9), "takes a mask or an image"),
        (lambda model: model.unet.register_to_config(time_cond_proj_dim=256), "it is distilled"),
    ],
)
def test_denoiser_with_unsupported_configuration_raises(modify_pipeline, message):
    modify_pipeline(pipeline := make_pipeline())
    with pytest.raises(UserError, match=message):
        Denoiser(pipeline)


def test_denoiser_with_flux_pipeline_raises():
    with pytest.raises(UserError, match="A FluxPipeline cannot be fine-tuned here"):
        Denoiser(tiny_pipelines.build_flux())


def test_load_adapter_replaces_previous_and_raises_on_unmatched_keys(tuner_factory, tmp_path):
    trained_pipeline, other_pipeline = make_pipeline(), make_pipeline()
    train_and_serialize(tuner_factory(trained_pipeline), 1)
    tensors = load(serialize_adapter(trained_pipeline.unet))
    save_file(tensors, tmp_path / ADAPTER_FILE_NAME)
    assert load_adapter(other_pipeline, tmp_path) == load_adapter(other_pipeline, tmp_path / ADAPTER_FILE_NAME)
    np.testing.assert_allclose(generate_image(other_pipeline), generate_image(trained_pipeline), atol=1e-4)
    for old_prefix, new_prefix in [("unet.", "transformer."), ("mid_block", "late_block")]:
        save_file(
            {name.replace(old_prefix, new_prefix): tensor for name, tensor in tensors.items()},
            tmp_path / ADAPTER_FILE_NAME,
        )
        with pytest.raises(ModelUnavailableError, match="its layers are not the model's"):
            load_adapter(other_pipeline, tmp_path)
    incomplete_tensors = dict(tensors)
    del incomplete_tensors[max(name for name in tensors if ".lora_A." in name)]
    save_file(incomplete_tensors, tmp_path / ADAPTER_FILE_NAME)
    with pytest.raises(ModelUnavailableError, match="its layers are not the model's"):
        load_adapter(other_pipeline, tmp_path)
    (tmp_path / "adapter.bin").touch()
    with pytest.raises(UserError, match="is no LoRA adapter"):
        load_adapter(other_pipeline, tmp_path / "adapter.bin")
