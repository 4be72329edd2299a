import pytest

from tests.support.monitor_samples import build_checkpoint_series


@pytest.fixture(autouse=True)
def _stubbed_svg_rendering(monkeypatch, request):
    """Stub SVG rendering, which dominates a small run's time, except in tests with "plot" in their name."""
    if "plot" not in request.node.name:
        monkeypatch.setattr("interp.monitoring.charts.as_svg", lambda chart: "<svg/>")


@pytest.fixture
def checkpoint_series(sample_directory, tmp_path):
    return build_checkpoint_series(sample_directory, tmp_path / "steps")
