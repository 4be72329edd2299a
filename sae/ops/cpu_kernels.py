"""Faster CPU kernels for any model's linear layers and attention, where no gradient is needed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sae.ops.devices import get_fast_dtype


def use_fast_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which this thread multiplies through oneDNN. Torch's default, MKL, is half as fast on AMD."""
    has_avx = device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return _OneDnnMode(get_fast_dtype(device)) if has_avx else nullcontext()


class _OneDnnMode(TorchFunctionMode):
    def __init__(self, native_dtype: torch.dtype) -> None:
        super().__init__()
        self._dtypes = (torch.float32, native_dtype)
        # Torch's fused attention is fast in bfloat16 only with Intel AMX.
        self._use_unfused_attention = native_dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get(
            "amx_tile", False
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and args[0].dtype in self._dtypes:
            return _apply_linear(*args, **kwargs)
        if (
            func is functional.scaled_dot_product_attention
            and self._use_unfused_attention
            and _is_plain_attention(args, kwargs)
        ):
            return _apply_attention(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _is_plain_attention(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    options = (argument_value for name, argument_value in kwargs.items() if name != "scale")
    has_no_options = all(not isinstance(argument_value, Tensor) and not argument_value for argument_value in options)
    return has_no_options and len(args) == 3 and args[0].dtype == torch.bfloat16


def _apply_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    query = query * (scale or query.shape[-1] ** -0.5)
    # The same softmax from smaller scores, which bfloat16 rounds less.
    key = key - key.mean(-2, keepdim=True)
    return (query @ key.mT).softmax(-1) @ value
