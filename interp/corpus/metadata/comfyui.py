"""Extracting generation parameters from a ComfyUI graph.

sd-parsers follows every link, so it traverses nodes of any type. But it loses the model behind a LoRA, misses the nodes
of SDXL, Flux and SD 3, and mixes both prompts behind a ControlNet. This module therefore follows the links of ComfyUI's
built-in nodes, and falls back to sd-parsers where those give no result.
"""

from collections.abc import Callable, Iterator
from typing import Any

from sd_parsers.parsers import ComfyUIParser

MAX_NODES = 2_000
MAX_SAMPLERS = 32
_TEXT_INPUT_NAMES = ("text", "text_g", "t5xxl", "prompt", "clip_l")

NodeInputs = dict[str, Any]
NodeGraph = dict[str, NodeInputs]


def parse_comfyui_graph(nodes: dict[str, Any]) -> dict[str, Any] | None:
    """Return the parameters of the first sampling pass in `nodes`, or None.

    The file does not record which branch produced the image, so a parameter is kept only if all branches agree on it.
    """
    if len(nodes) > MAX_NODES:
        return None
    # Zeroed conditioning means an empty prompt.
    graph: NodeGraph = {
        node_id: {} if node.get("class_type") == "ConditioningZeroOut" else node.get("inputs", {})
        for node_id, node in nodes.items()
    }
    samplers = list(filter(_is_sampler, graph.values()))
    if len(samplers) > MAX_SAMPLERS:
        return None
    passes = [
        _extract_sampler_parameters(graph, sampler)
        for sampler in samplers
        if not any(map(_is_sampler, _walk_upstream(graph, sampler.get("latent_image"), lambda _: True)))
    ]
    if not passes:
        return _parse_with_sd_parsers(nodes, graph)
    parameters = {
        name: parameter_value
        for name, parameter_value in passes[0].items()
        if all(other_pass[name] == parameter_value for other_pass in passes)
    }
    if parameters.get("prompt") == "" and (fallback_parameters := _parse_with_sd_parsers(nodes, graph)):
        return parameters | {
            prompt_key: parameters.get(prompt_key) or fallback_parameters[prompt_key]
            for prompt_key in ("prompt", "negative_prompt")
        }
    return parameters


def _parse_with_sd_parsers(nodes: dict[str, Any], graph: NodeGraph) -> dict[str, Any] | None:
    """Parse a single-pass graph with sd-parsers.

    It needs the editor's link list, which API graphs lack, so build one.
    """
    if sum("cfg" in node for node in graph.values()) != 1:
        return None
    links = [
        (0, input_value[0], 0, node_id, 0, name.upper())
        for node_id, node in graph.items()
        for name, input_value in node.items()
        if _get_linked_node(graph, input_value)
    ]
    for sampler in ComfyUIParser().parse({"prompt": nodes, "workflow": {"links": links}}).samplers:
        prompts_by_key = {"prompt": sampler.prompts, "negative_prompt": sampler.negative_prompts}
        # Of several texts, a switch may have used only one.
        texts = {
            prompt_key: prompts[0].value if len(prompts) == 1 else None
            for prompt_key, prompts in prompts_by_key.items()
        }
        texts = texts if len(set(texts.values())) == 2 else dict.fromkeys(texts)
        return texts | {"seed": sampler.parameters.get("seed"), "model": sampler.model and sampler.model.name}
    return None


def _is_sampler(node: NodeInputs) -> bool:
    return "guider" in node or ({"model", "positive"} <= node.keys() and not {"seed", "noise_seed"}.isdisjoint(node))


def _extract_sampler_parameters(graph: NodeGraph, sampler: NodeInputs) -> dict[str, Any]:
    guider_node = _get_linked_node(graph, sampler.get("guider")) or sampler
    noise_node = _get_linked_node(graph, sampler.get("noise")) or sampler
    loaders = list(_walk_upstream(graph, guider_node.get("model"), lambda name: name == "model"))
    model_loader = loaders[-1] if loaders else {}
    return {
        "prompt": _resolve_prompt(graph, guider_node.get("positive", guider_node.get("conditioning")), "positive"),
        "negative_prompt": _resolve_prompt(graph, guider_node.get("negative"), "negative"),
        "seed": _resolve_literal(graph, noise_node.get("seed", noise_node.get("noise_seed"))),
        "model": _resolve_literal(graph, model_loader.get("ckpt_name", model_loader.get("unet_name"))),
        "loras": [name for node in loaders for name in _get_enabled_loras(graph, node) if name != "None"],
    }


def _get_enabled_loras(graph: NodeGraph, node: NodeInputs) -> list[Any]:
    """Return the names of the enabled LoRAs in `node`. rgthree's loader has one dictionary per LoRA."""
    if "lora_name" in node:
        return (
            [_resolve_literal(graph, node["lora_name"])]
            if node.get("strength_model", 1) or node.get("strength_clip")
            else []
        )
    return [slot.get("lora") for slot in node.values() if isinstance(slot, dict) and slot.get("on")]


def _resolve_prompt(graph: NodeGraph, link: Any, input_name: str) -> str | None:
    encoders = _walk_upstream(graph, link, lambda name: name == input_name or name.startswith("conditioning"))
    texts = [
        _resolve_literal(graph, node[key])
        for node in encoders
        for key in [text_key for text_key in _TEXT_INPUT_NAMES if text_key in node][:1]
    ]
    return ", ".join(dict.fromkeys(filter(None, texts))) if all(isinstance(text, str) for text in texts) else None


def _get_linked_node(graph: NodeGraph, input_value: Any) -> NodeInputs:
    return graph.get(str(input_value[0]), {}) if isinstance(input_value, list) and input_value else {}


def _resolve_literal(graph: NodeGraph, input_value: Any) -> Any:
    """Return `input_value` if it is a literal, or the literal of the primitive node that it links to.

    Computed values give None.
    """
    if not isinstance(input_value, list):
        return input_value
    input_values = list(_get_linked_node(graph, input_value).values())
    return input_values[0] if len(input_values) == 1 and not isinstance(input_values[0], list) else None


def _walk_upstream(graph: NodeGraph, link: Any, should_follow: Callable[[str], bool]) -> Iterator[NodeInputs]:
    """Yield the node at `link` and its ancestors, through the inputs whose names pass `should_follow`."""
    pending_links, visited_ids = [link], set()
    while pending_links:
        node = _get_linked_node(graph, pending_links.pop())
        if node and id(node) not in visited_ids:
            visited_ids.add(id(node))
            yield node
            pending_links += [input_value for name, input_value in reversed(node.items()) if should_follow(name)]
