"""Image features from a small vision-language model: its hidden state where it predicts the next token."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
import transformers
from PIL import Image

from interp.autointerp.model_loading import TransformersLoader
from sae.encoders import open_model_thread_pool
from sae.hub import hash_weights
from sae.images import crop_centre_square
from sae.ops.devices import find_device, get_fast_dtype

DESCRIPTION_PROMPT = "Describe the image."
ANSWER_PREFIXES = (
    "The image shows",
    "The image shows a",
    "The image is a",
    "The style is",
    "The texture is",
    "The colors are",
    "The lighting is",
    "The background is",
)


class FeatureCacheProtocol(Protocol):
    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, vector: bytes, /) -> None: ...


class TokenTrie:
    """Packs `prompts` into one token sequence that stores each shared prefix once, for a single forward pass.

    With `mask` and `positions`, the hidden state at `ends[i]` equals the final state for prompt i alone.
    """

    def __init__(self, prompts: Sequence[Sequence[int]]) -> None:
        nodes: dict[tuple[int, ...], int] = {}
        for prompt in prompts:
            for length in range(1, len(prompt) + 1):
                nodes.setdefault(tuple(prompt[:length]), len(nodes))
        self.tokens = torch.tensor([path[-1] for path in nodes])
        self.positions = torch.tensor([len(path) - 1 for path in nodes])
        self.ends = torch.tensor([nodes[tuple(prompt)] for prompt in prompts])
        self.mask = torch.eye(len(nodes), dtype=torch.bool)  # Each node attends to itself and its ancestors.
        for path, node in nodes.items():
            if len(path) > 1:
                self.mask[node] |= self.mask[nodes[path[:-1]]]


class VlmFeatureExtractor:
    """Encodes an image as one vector, whose dot product with a word's vector is that word's mean logit.

    The mean is over the next token after each of `ANSWER_PREFIXES`, and over the image tokens, which together count as
    one more prefix: their logits describe each region of the image. Vectors are stored in `cache`.
    """

    def __init__(self, model: str, device: str = "auto", cache: FeatureCacheProtocol | None = None) -> None:
        self._device, self._cache = find_device(device), {} if cache is None else cache
        loader = TransformersLoader(model, "Choose a SmolVLM model or directory with --model.")
        model_type = loader.load_component(transformers.AutoConfig).model_type
        if model_type not in ("idefics3", "smolvlm"):
            raise loader.make_error(f"is a {model_type} model, which cannot label or judge here")
        self._vlm = loader.load_network(
            transformers.AutoModelForImageTextToText, self._device, get_fast_dtype(self._device)
        )
        output_embeddings = self._vlm.lm_head.weight.float().cpu()
        self._token_vectors = (output_embeddings - output_embeddings.mean(0)).numpy()

        # The vision tower dominates the run time, and thumbnails are small. So it gets half the resolution that it was
        # trained on, and each patch that it returns is repeated to fill the grid that the language model expects.
        vision_config = self._vlm.config.vision_config
        patches_per_side = vision_config.image_size // vision_config.patch_size
        reduced_patch_count = math.ceil(patches_per_side / 2)
        self._image_size = reduced_patch_count * vision_config.patch_size
        source_indices = torch.arange(patches_per_side) * reduced_patch_count // patches_per_side
        self._upsampling_indices = (
            (source_indices[:, None] * reduced_patch_count + source_indices).flatten().to(self._device)
        )

        self._processor = loader.load_component(transformers.AutoProcessor)
        self._trie = TokenTrie([self._tokenize_prompt(prefix, vision_config.image_size) for prefix in ANSWER_PREFIXES])
        self._is_image_token = self._trie.tokens == self._vlm.config.image_token_id
        weights_hash = hash_weights(loader.directory)
        self._cache_key_prefix = repr(
            (weights_hash, self._vlm.dtype, self._device.type, self._image_size, DESCRIPTION_PROMPT, ANSWER_PREFIXES)
        )

    def extract_features(self, images: Iterable[Image.Image]) -> np.ndarray:
        """Return the vectors [images, width] of the RGB `images`.

        Each image gets its own forward pass, because batching would change the rounding.
        """
        keyed_images = [(self._compute_cache_key(image), image) for image in images]
        vectors = {key: self._cache.get(key) for key, _ in keyed_images}
        uncached_images = {key: image for key, image in keyed_images if vectors[key] is None}
        for key, vector in zip(uncached_images, self._encode_images(list(uncached_images.values())), strict=True):
            vectors[key] = self._cache[key] = vector.tobytes()
        vector_bytes = b"".join(vectors[key] or b"" for key, _ in keyed_images)
        return np.frombuffer(vector_bytes, np.float32).reshape(-1, self._token_vectors.shape[1]).copy()

    def _encode_images(self, images: Sequence[Image.Image]) -> Iterator[np.ndarray]:
        """Yield the vector of each of `images`, with one image per core if there are enough: one pass parallelises
        poorly.
        """
        core_count = torch.get_num_threads()
        if self._device.type != "cpu" or not 1 < core_count <= len(images):
            yield from map(self._encode_image, images)
            return
        with open_model_thread_pool(core_count) as pool:
            yield from pool.map(self._encode_image, images)

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return [texts, width]: for each of `texts`, the mean over its words of their token vectors.

        Letter case and word order are ignored.
        """
        return np.stack([self._embed_text(text.lower()) for text in texts])

    def embed_cues(self, groups: Iterable[Sequence[str]]) -> np.ndarray:
        """Return [groups, width]: for each of `groups`, the mean vector of its words' first tokens, preserving case."""
        return np.stack(
            [self._token_vectors[[self._tokenize_word(word)[0] for word in words]].mean(0) for words in groups]
        )

    def _embed_text(self, text: str) -> np.ndarray:
        return np.mean(
            [self._token_vectors[self._tokenize_word(word)].mean(0) for word in re.findall(r"\w+", text) or [text]], 0
        )

    def _tokenize_word(self, word: str) -> list[int]:
        return self._processor.tokenizer.encode(f" {word}", add_special_tokens=False)

    def _compute_cache_key(self, image: Image.Image) -> str:
        return hashlib.sha256(f"{self._cache_key_prefix}{image.size}".encode() + image.tobytes()).hexdigest()[:32]

    def _encode_image(self, image: Image.Image) -> np.ndarray:
        square_pixels = torch.tensor(np.asarray(crop_centre_square(image, self._image_size))) / 255
        image_processor = self._processor.image_processor
        pixels = (
            (square_pixels - torch.tensor(image_processor.image_mean)) / torch.tensor(image_processor.image_std)
        ).permute(2, 0, 1)[None]
        model = self._vlm.model
        patches = model.vision_model(pixel_values=pixels.to(self._device, self._vlm.dtype)).last_hidden_state
        tokens = model.get_input_embeddings()(self._trie.tokens.to(self._device))
        tokens[self._is_image_token] = model.connector(patches[:, self._upsampling_indices])[0]
        output = model.text_model(
            inputs_embeds=tokens[None],
            attention_mask=self._trie.mask[None, None].to(self._device),
            position_ids=self._trie.positions[None].to(self._device),
            use_cache=False,
        )
        hidden_states = output.last_hidden_state[0].float().cpu()
        return (
            torch.cat([hidden_states[self._trie.ends], hidden_states[self._is_image_token].mean(0, keepdim=True)])
            .mean(0)
            .numpy()
        )

    def _tokenize_prompt(self, answer_prefix: str, image_size: int) -> list[int]:
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DESCRIPTION_PROMPT}]}
        text = self._processor.apply_chat_template([message], add_generation_prompt=True)
        inputs = self._processor(
            text=f"{text} {answer_prefix}",
            images=[Image.new("RGB", (image_size, image_size))],
            do_resize=False,
            do_image_splitting=False,
            return_tensors="pt",
        )
        return inputs.input_ids[0].tolist()
