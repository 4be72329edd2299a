"""Commands on a workspace without write permission."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no POSIX permissions")

_SCRIPT = """
import json, sys
from interp import Workspace
from sae.errors import LouvreError

workspace, results = Workspace(sys.argv[1]), {}
calls = {
    "audit": lambda: workspace.audit(reencode=False).message,
    "compare": lambda: len(workspace.compare("artwork", "photo").concepts),
    "new audit": lambda: workspace.audit(reencode=False, seed=1),
    "index": workspace.index,
    "edit": lambda: workspace.edit(0, name="new name"),
}
for name, call in calls.items():
    try:
        results[name] = call()
    except LouvreError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


@pytest.fixture
def unprivileged_prefix():
    """The command prefix that makes a subprocess subject to file permissions, which root otherwise overrides."""
    if os.geteuid() != 0:
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot drop CAP_DAC_OVERRIDE")
    return prefix


def test_read_only_workspace_serves_current_results_and_rejects_writes(workspace_copy, unprivileged_prefix):
    expected_message = workspace_copy.audit(reencode=False).message
    expected_row_count = len(workspace_copy.compare("artwork", "photo").concepts)
    subprocess.run(["chmod", "-R", "a-w", workspace_copy.path], check=True)
    try:
        command = [*unprivileged_prefix, sys.executable, "-c", _SCRIPT, workspace_copy.path]
        results = json.loads(subprocess.check_output(command))
    finally:
        subprocess.run(["chmod", "-R", "u+w", workspace_copy.path], check=True)
    assert (results["audit"], results["compare"]) == (expected_message, expected_row_count)
    for name in ("new audit", "index", "edit"):
        assert results[name].startswith(f"The workspace {workspace_copy.path} is read-only")
