import subprocess
import sys

# Runs in a subprocess, because this process has imported torch.
BRUTE_FORCE_SCRIPT = """
import numpy as np
from scipy import sparse
from interp.exemplars.faiss_worker import find_top_images

for seed in range(60):
    rng = np.random.default_rng(seed)
    concept_count, k = rng.integers(1, 9), int(rng.integers(1, 50))
    density = rng.choice([0, 0.02, 0.5, 1], concept_count)
    shapes = [(n, concept_count) for n in rng.integers(0, 90, 3)]
    blocks = [rng.integers(1, 40, shape) * (rng.random(shape) < density) for shape in shapes]
    shards = [sparse.csr_array(block.astype(np.float32)) for block in blocks]
    values, rows = find_top_images(shards, int(concept_count), k)
    for concept, column in enumerate(np.concatenate(blocks).T):
        top_rows = rows[concept][rows[concept] >= 0]
        assert len(set(top_rows)) == len(top_rows), seed
        assert column[top_rows].tolist() == values[concept][: len(top_rows)].tolist(), seed
        assert column[top_rows].tolist() == sorted(column[column > 0], reverse=True)[:k], seed
"""


def test_top_images_with_ties_dead_concepts_and_empty_shards_equals_brute_force():
    process = subprocess.run([sys.executable, "-c", BRUTE_FORCE_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
