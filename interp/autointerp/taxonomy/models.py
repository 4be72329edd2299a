"""The models of the local taxonomy provider: a sentence encoder, and an instruct model for headings and synonyms."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from interp.autointerp.model_loading import TransformersLoader
from interp.autointerp.taxonomy.items import to_prompt_json
from sae.ops.devices import find_device, get_fast_dtype

_BATCH_SIZE = 128
_SUGGESTION_COUNT = 6
_HEADING_INSTRUCTION = (
    "You are given a JSON list of image labels. Reply with a heading for the whole list, in one to three words."
)
# Chosen to be unlike any likely label, so that a heading is not copied from them.
_HEADING_EXAMPLES = (
    (["violin", "trumpet", "drum kit", "flute"], "musical instruments"),
    (["joy", "anger", "quiet sadness"], "emotions"),
    (["italic letters", "bold serif", "handwriting", "gothic script"], "lettering styles"),
    (["sweet", "bitter aftertaste", "salty", "smoky"], "flavours"),
)
_SYNONYM_PROMPT = """Do the two labels mean the same thing?
"loud music" and "quiet music": different
"fiddle" and "violin": same
"spicy food" and "spiced foods": same
"upper shelf" and "lower shelf": different
"apple pie" and "cherry pie": different
"quick runner" and "fast runner": same
"""


class SentenceEncoder:
    def __init__(self, model: str, device: str) -> None:
        self._device = find_device(device)
        loader = TransformersLoader(model, "Set `embedder` under [taxonomy] to a sentence-transformers model or path.")
        self._network = loader.load_network(transformers.AutoModel, self._device, torch.float32)
        self._tokenizer = loader.load_tokenizer()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit vectors [texts, width]: the normalised mean of each text's token states."""
        order = np.argsort([len(text) for text in texts], kind="stable")  # Sorting minimises padding.
        hidden_state_sums = []
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = [texts[index] for index in order[start : start + _BATCH_SIZE].tolist()]
            tokens = self._tokenizer(batch, padding=True, truncation=True, max_length=48, return_tensors="pt")
            hidden_states = self._network(**tokens.to(self._device)).last_hidden_state
            hidden_state_sums.append((hidden_states * tokens.attention_mask[..., None]).sum(1).cpu())
        return torch.nn.functional.normalize(torch.cat(hidden_state_sums)).numpy()[np.argsort(order)]


class InstructModel:
    def __init__(self, model: str, device: str) -> None:
        self._device = find_device(device)
        loader = TransformersLoader(model, "Choose an instruct model or directory with --model.")
        self._network = loader.load_network(
            transformers.AutoModelForCausalLM, self._device, get_fast_dtype(self._device)
        )
        self._tokenizer = loader.load_tokenizer()
        if not self._tokenizer.chat_template:
            raise loader.make_error("has no chat template")
        self._run_heading_prompt, self._run_synonym_prompt = (
            self._cache_prompt_prefix(self._build_heading_prompt),
            self._cache_prompt_prefix(self._build_synonym_prompt),
        )

    def suggest_headings(self, labels: Sequence[str]) -> list[str]:
        """Return headings for `labels`, most likely first: the top first tokens, each continued by greedy decoding."""
        prompt = self._build_heading_prompt(labels)
        logits, cache = self._run_heading_prompt(prompt)
        cache.batch_repeat_interleave(_SUGGESTION_COUNT)
        first_tokens = logits.topk(_SUGGESTION_COUNT).indices[:, None]
        input_tokens = torch.cat([self._to_tensor(prompt).expand(_SUGGESTION_COUNT, -1), first_tokens], dim=1)
        output_tokens = self._network.generate(
            input_tokens, attention_mask=torch.ones_like(input_tokens), cache=cache, max_new_tokens=6, do_sample=False
        )
        return self._tokenizer.batch_decode(output_tokens[:, len(prompt) :], skip_special_tokens=True)

    def is_synonym(self, first_name: str, second_name: str) -> bool:
        """Return whether the model gives "same" a higher logit than "different" for `first_name` and `second_name`."""
        logits, _ = self._run_synonym_prompt(self._build_synonym_prompt([first_name, second_name]))
        same_token, different_token = (
            self._tokenizer.encode(word, add_special_tokens=False)[0] for word in (" same", " different")
        )
        return bool(logits[same_token] > logits[different_token])

    def _cache_prompt_prefix(
        self, build_prompt: Callable[[Sequence[str]], list[int]]
    ) -> Callable[[list[int]], tuple[torch.Tensor, Any]]:
        """Run the prefix that all prompts from `build_prompt` share, once.

        Return a function that runs the rest of a prompt and returns the logits and the key-value cache.
        """
        token_pairs = enumerate(zip(build_prompt(["a", "a"]), build_prompt(["b", "b"]), strict=False))
        prefix_length = (
            next(index for index, (first_token, second_token) in token_pairs if first_token != second_token) - 1
        )
        prefix_cache = transformers.DynamicCache(config=self._network.config)
        self._network(self._to_tensor(build_prompt(["a", "a"])[:prefix_length]), cache=prefix_cache, logits_to_keep=1)

        def run_prompt(tokens: list[int]) -> tuple[torch.Tensor, Any]:
            cache = copy.deepcopy(prefix_cache)
            return self._network(self._to_tensor(tokens[prefix_length:]), cache=cache, logits_to_keep=1).logits[
                0, -1
            ], cache

        return run_prompt

    def _to_tensor(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self._device)

    def _build_heading_prompt(self, labels: Sequence[str]) -> list[int]:
        messages = [{"role": "system", "content": _HEADING_INSTRUCTION}]
        for names, heading in _HEADING_EXAMPLES:
            messages += [{"role": "user", "content": to_prompt_json(names)}, {"role": "assistant", "content": heading}]
        messages.append({"role": "user", "content": to_prompt_json(list(labels))})
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def _build_synonym_prompt(self, labels: Sequence[str]) -> list[int]:
        return self._tokenizer.encode(f"{_SYNONYM_PROMPT}{' and '.join(map(to_prompt_json, labels))}:")
