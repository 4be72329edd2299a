"""`--ray` where Ray cannot be imported."""

import sys

import pytest


@pytest.mark.parametrize(
    ("version", "expected"), [((3, 14), "pip install 'louvre-interp[ray]'"), ((3, 15), "no build for Python 3.15")]
)
def test_ray_flag_without_ray_explains_why(
    sample_directory, tiny_settings, tmp_path, louvre, monkeypatch, version, expected
):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("interp.runtime.executor.sys", type("FakeSys", (), {"version_info": version}))
    for name in ("ray_connection", "ray_executor"):
        monkeypatch.delitem(sys.modules, f"interp.runtime.{name}", raising=False)
    encoder = tiny_settings["encoder"]["model"]
    exit_code, _, error = louvre("add", sample_directory, "-w", tmp_path / "workspace", "--encoder", encoder, "--ray")
    assert exit_code == 2 and expected in error
