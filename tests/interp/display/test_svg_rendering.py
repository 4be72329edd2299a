"""Rendering charts under an address-space limit, which can abort V8."""

import subprocess
import sys

import pytest

LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]) * 2**30,) * 2)
from interp.figures.svg_rendering import render_svg
print(render_svg({"mark": "point", "data": {"values": [{}]}}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize(("limit_gib", "exit_code", "expected"), [(12, 1, "Raise `ulimit -v`"), (96, 0, "<svg")])
def test_render_svg_with_address_space_limit_never_aborts(limit_gib, exit_code, expected):
    process = subprocess.run([sys.executable, "-c", LIMITED_SCRIPT, str(limit_gib)], capture_output=True, text=True)
    assert process.returncode == exit_code and expected in process.stdout + process.stderr
