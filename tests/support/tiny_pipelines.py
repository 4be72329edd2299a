"""Real diffusers pipelines with tiny random weights, which generate 16 px images."""

import string


def _build_clip():
    import transformers

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "!", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=len(vocab), bos_token_id=0, eos_token_id=2, pad_token_id=1, **sizes)
    return transformers.CLIPTextModel(config), transformers.CLIPTokenizer(vocab, [], model_max_length=16), sizes


def _build_vae(**options):
    import diffusers

    return diffusers.AutoencoderKL(
        block_out_channels=(4, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
        **options,
    )


def build_stable_diffusion(seed=0):
    """Return a Stable Diffusion pipeline whose safety checker accepts every image."""
    import diffusers
    import torch
    import transformers
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    torch.manual_seed(seed)
    text_encoder, tokenizer, sizes = _build_clip()
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(4, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    vision_config = sizes | {"image_size": 8, "patch_size": 4}
    return diffusers.StableDiffusionPipeline(
        vae=_build_vae(),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=unet,
        # It samples new noise at every step, which could make an image depend on its batch.
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        safety_checker=StableDiffusionSafetyChecker(
            transformers.CLIPConfig(vision_config=vision_config, projection_dim=8)
        ),
        feature_extractor=transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
    )


def build_flux(guidance_embeds=False):
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    text_encoder, tokenizer, _ = _build_clip()
    t5_config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=guidance_embeds,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_build_vae(shift_factor=0.1),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5_config),
        tokenizer_2=tokenizer,
        transformer=transformer,
    )


def build_kandinsky():
    """Return a Kandinsky 2.2 pipeline with the real scale factor of 8 and the model's DDPM schedule."""
    import diffusers
    import torch

    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        in_channels=4,
        out_channels=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        attention_head_dim=4,
        cross_attention_dim=32,
        encoder_hid_dim=32,
        encoder_hid_dim_type="image_proj",
        addition_embed_type="image",
        resnet_time_scale_shift="scale_shift",
    )
    movq = diffusers.VQModel(
        block_out_channels=(32,) * 4,
        down_block_types=(*["DownEncoderBlock2D"] * 3, "AttnDownEncoderBlock2D"),
        up_block_types=("AttnUpDecoderBlock2D", *["UpDecoderBlock2D"] * 3),
        latent_channels=4,
        vq_embed_dim=4,
        num_vq_embeddings=12,
        norm_num_groups=8,
        norm_type="spatial",
    )
    scheduler = diffusers.DDPMScheduler(beta_start=0.00085, beta_end=0.012, steps_offset=1)
    return diffusers.KandinskyV22Pipeline(unet=unet, scheduler=scheduler, movq=movq)
