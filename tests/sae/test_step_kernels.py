"""The GPU step in Triton's interpreter, without a GPU.

The interpreter is selected at import, so this uses a subprocess.
"""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_kernels_in_interpreter_match_dense_autograd_and_sort():
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":
    import test_step
    from triton.runtime.interpreter import InterpreterBuilder

    from sae.ops import cuda_kernels, cuda_topk
    from sae.training import cuda_step

    class UncapturedCudaStep(cuda_step.CudaStep):
        def __call__(self, batch):
            self.scalars.copy_(self.schedule[self.state.completed_steps])
            return self._run_step(batch)

    original_create_splat = InterpreterBuilder.create_splat

    def create_splat(builder, block_type, scalar):
        """Keep a broadcast comparison boolean. Triton 3.9's interpreter casts it to an integer and rejects the mask."""
        block = original_create_splat(builder, block_type, scalar)
        if scalar.data.dtype == bool:
            block.data = block.data.astype(bool)
        return block

    InterpreterBuilder.create_splat = create_splat
    cuda_step.compute_paired_products = cuda_kernels.compute_paired_products_on_gpu
    test_step.make_step, test_step.CONCEPTS = UncapturedCudaStep, 70
    test_step.test_step_loss_and_gradients_match_dense_autograd("a concept in every row", 2, "cpu")
    test_step.test_step_sequence_matches_torch_adam("cpu", steps=2)
    for count in (300, 20_000):
        test_step.test_gpu_top_k_matches_sort(True, count, torch.bfloat16, "cpu")
    for shape in ((7, 64), (7, 65)):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) - 2
        assert torch.equal(cuda_topk.find_positive_indices(values), (values > 0).flatten().nonzero().squeeze(1))
