"""One adapter per model library: load a model directory, and map normalised pixels to one vector per image."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from sae.errors import ModelUnavailableError, UserError
from sae.hub import silence_transformers
from sae.space import CENTRE_CROP, Resize


class Backbone(nn.Module):
    """A vision model with its preprocessing parameters. `layers` selects the blocks to mean-pool, if any."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resize: Resize = CENTRE_CROP
    any_size = False
    layers: tuple[int, ...]

    def compute_feature_maps(self, pixels: Tensor) -> Sequence[Tensor]:
        """Return the unpooled output (n, channels, rows, columns) of each of `layers`; without any, the last output."""
        raise NotImplementedError

    def compute_pooled_output(self, pixels: Tensor) -> Tensor:
        """Return the model's default embedding (n, dim) of `pixels`."""
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        if not self.layers:
            return self.compute_pooled_output(pixels)
        return torch.cat([layer.float().mean((2, 3)) for layer in self.compute_feature_maps(pixels)], dim=1)


class TransformersBackbone(Backbone):
    def __init__(self, directory: Path, layers: tuple[int, ...]) -> None:
        import transformers

        super().__init__()
        silence_transformers()
        # If `trust_remote_code` is unset, transformers prompts the user to run the model's custom code.
        model_config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        config = getattr(model_config, "vision_config", model_config)
        if config.model_type == "siglip2_vision_model":
            raise UserError("NaFlex models have no fixed input size. Give --encoder a fixed-resolution SigLIP 2.")
        self.layers = layers
        if layers:
            if not hasattr(config, "patch_size") or not 1 <= min(layers) <= max(layers) <= config.num_hidden_layers:
                raise UserError(f"This {config.model_type} model has no patch tokens at layers {list(layers)}.")
            # Later blocks do not affect the selected layers, so they are not loaded.
            config.num_hidden_layers = max(layers)
        model_class = transformers.AutoModel
        if config.model_type == "clip_vision_model" and not layers:
            config.projection_dim = model_config.projection_dim
            model_class = transformers.CLIPVisionModelWithProjection
        self.model, loading_info = model_class.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        # Classifier checkpoints omit the pooler. Any other missing weight would be randomly initialised.
        self.has_pooler = not loading_info["missing_keys"]
        if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
            raise ModelUnavailableError(
                f"The checkpoint in {directory} lacks {missing_keys[0]}. Choose another --encoder."
            )

        processor_directory = (
            directory if (directory / "preprocessor_config.json").exists() else directory.parent / "image_processor"
        )
        processor = transformers.AutoImageProcessor.from_pretrained(processor_directory, trust_remote_code=False)
        is_cropped = getattr(processor, "do_center_crop", False)
        shape = processor.crop_size if is_cropped else processor.size
        self.size = shape.get("height") or shape["shortest_edge"]
        if not is_cropped and shape.get("height"):
            self.resize = "stretch, bilinear" if processor.resample == Image.Resampling.BILINEAR else "stretch, bicubic"
        self.mean, self.std = processor.image_mean, processor.image_std
        self.any_size = config.model_type.startswith("dinov") or not hasattr(config, "patch_size")

    def compute_feature_maps(self, pixels: Tensor) -> Sequence[Tensor]:
        output = self.model(pixel_values=pixels, output_hidden_states=bool(self.layers))
        if not self.layers:
            return [output.last_hidden_state]
        grid_size = pixels.shape[-1] // self.model.config.patch_size
        norm = next(
            module
            for name, module in self.model.named_modules()
            if name.removeprefix("vision_model.") in ("layernorm", "post_layernorm", "norm")
        )
        # The class token and any registers come first.
        tokens = (norm(output.hidden_states[layer][:, -(grid_size**2) :]) for layer in self.layers)
        return [patches.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2) for patches in tokens]

    def compute_pooled_output(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=pixels)
        if "image_embeds" in output:
            return output.image_embeds
        if self.has_pooler and "pooler_output" in output:
            return output.pooler_output.flatten(1)
        return output.last_hidden_state[:, 0]


class TimmBackbone(Backbone):
    def __init__(self, directory: Path, layers: tuple[int, ...]) -> None:
        import timm

        super().__init__()
        self.layers = layers
        self.model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
        config = timm.data.resolve_model_data_config(self.model)
        self.size, self.mean, self.std = config["input_size"][-1], config["mean"], config["std"]

    def compute_feature_maps(self, pixels: Tensor) -> Sequence[Tensor]:
        if not self.layers:
            return [self.model.forward_features(pixels)]
        return self.model.forward_intermediates(
            pixels, indices=[layer - 1 for layer in self.layers], norm=True, stop_early=True, intermediates_only=True
        )

    def compute_pooled_output(self, pixels: Tensor) -> Tensor:
        return self.model(pixels)


class OpenClipBackbone(Backbone):
    def __init__(self, directory: Path, layers: tuple[int, ...]) -> None:
        import open_clip

        super().__init__()
        self.layers = layers
        # Unlike `create_model`, this raises where it would otherwise return random weights.
        self.model = open_clip.create_model_from_pretrained(f"local-dir:{directory}", return_transform=False).visual
        config = self.model.preprocess_cfg
        self.size = config["size"] if isinstance(config["size"], int) else config["size"][0]
        self.mean, self.std = config["mean"], config["std"]
        if config.get("resize_mode") == "squash":
            self.resize = "stretch, bilinear" if config.get("interpolation") == "bilinear" else "stretch, bicubic"
        else:
            self.resize = "short side, bicubic, rounded centre crop"

    def compute_feature_maps(self, pixels: Tensor) -> Sequence[Tensor]:
        if not self.layers:
            return []
        output = self.model.forward_intermediates(
            pixels,
            indices=[layer - 1 for layer in self.layers],
            normalize_intermediates=True,
            stop_early=True,
            intermediates_only=True,
        )
        return output["image_intermediates"]

    def compute_pooled_output(self, pixels: Tensor) -> Tensor:
        return self.model(pixels)


BACKBONES: dict[str, Callable[[Path, tuple[int, ...]], Backbone]] = {
    "transformers": TransformersBackbone,
    "timm": TimmBackbone,
    "open_clip": OpenClipBackbone,
}
