"""Rendering a Vega-Lite specification as SVG, without a browser or network access."""

import sys
from collections.abc import Mapping
from typing import Any

from sae.errors import UserError

_MIN_ADDRESS_SPACE_GIB = 96
"""`vl_convert` runs Vega in V8, which reserves 64 GiB of address space and aborts the process if that fails."""


def render_svg(spec: Mapping[str, Any]) -> str:
    """Return the SVG of the Vega-Lite specification `spec`. Raise `UserError` under a low address-space limit."""
    _check_address_space_limit()
    import vl_convert

    return vl_convert.vegalite_to_svg(dict(spec), allowed_base_urls=[])


def _check_address_space_limit() -> None:
    if sys.platform != "linux":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY and limit < _MIN_ADDRESS_SPACE_GIB * 2**30:
        raise UserError(
            f"Rendering charts reserves address space beyond this process's limit of {limit / 2**30:.0f} GiB, though "
            f"it uses little memory. Raise `ulimit -v` to {_MIN_ADDRESS_SPACE_GIB} GiB, or run this on another machine."
        )
