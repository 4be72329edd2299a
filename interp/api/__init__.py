"""The Python API, which the command line and the dashboards also call. Each module holds one mixin of `Workspace`.

The mixins depend only on `core`. Jobs are imported where they are called, so that `status` and browsing load only what
they use.
"""

from interp.api.audits import AuditMixin
from interp.api.browsing import BrowsingMixin
from interp.api.corpus import CorpusMixin
from interp.api.dictionaries import DictionaryMixin
from interp.api.evaluation import EvaluationMixin
from interp.api.generation import GenerationMixin
from interp.api.labels import LabelMixin
from interp.api.maintenance import MaintenanceMixin
from interp.api.monitoring import MonitoringMixin
from interp.api.steering import SteeringMixin
from interp.api.taxonomy import TaxonomyMixin
from interp.api.tuning import TuningMixin


class Workspace(
    TuningMixin,
    MonitoringMixin,
    MaintenanceMixin,
    LabelMixin,
    TaxonomyMixin,
    AuditMixin,
    GenerationMixin,
    SteeringMixin,
    EvaluationMixin,
    BrowsingMixin,
    DictionaryMixin,
    CorpusMixin,
):
    """A directory of image embeddings, dictionaries and results. The first job that adds images creates it.

    `dictionary` selects a dictionary other than the current one, by id; `run` also accepts a bundle's path. With
    `auto_refresh=False`, a query whose inputs are missing or stale raises `UserError` instead of running their stage.
    `settings` override `louvre.toml` and have its structure: `Workspace("w", preset="clip", train={"k": 16})`.
    """
