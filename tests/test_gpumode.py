import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import assert_meets

THREE_SHAPES = ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))
TASK_SHAPES = (
    *((128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2)),
    *((384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2)),
)


def task_operands(rng, rows, columns, batches, b_rows=128):
    """The task's arrays with their batch axis first, and the right answer."""
    a, b = Sample.random(rng, (batches, rows, columns)), Sample.random(rng, (batches, b_rows, columns))
    b.scales[:] &= 0x87  # the task has no global scale, so this keeps most results within float16
    c = np.full((batches, rows, 1), np.nan, np.float16)
    return (a.codes, b.codes, a.scales, b.scales, c), expect_gemv(a, Sample(b.codes[:, 0], b.scales[:, 0]))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", TASK_SHAPES + THREE_SHAPES, ids=str)
def test_every_kernel_on_the_task_shapes(rng, shape, kernels):
    rows, columns, batches = shape
    w, x = Sample.random(rng, (batches, rows, columns)), Sample.random(rng, (batches, columns))
    expected, operands = expect_gemv(w, x), (w.tensor().to("cuda"), x.tensor().to("cuda"))
    for kernel in (None, *(each for each in kernels if each != "gemm" or batches == 1)):  # It needs shared weights.
        out = nvfp4.to_device(np.full((batches, rows), np.nan, np.float32))
        assert_meets(expected, nvfp4.gemv(*operands, out=out, kernel=kernel))
        assert expected.relative_error(out.numpy()) <= 1e-5


@pytest.mark.parametrize("b_rows", [1, 128])
@pytest.mark.parametrize("shape", [(128, 256, 1), (384, 7168, 2)], ids=str)
def test_numpy_arrays(rng, shape, b_rows):
    arrays, expected = task_operands(rng, *shape, b_rows)
    a, b, sfa, sfb, c = (array.transpose(1, 2, 0) for array in arrays)
    assert nvfp4.gpumode.custom_kernel((a, b, sfa, sfb, None, None, c)) is c
    assert_meets(expected, c[:, 0].T)


@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_torch_tensors(device, rng, shape):
    torch = pytest.importorskip("torch")
    arrays, expected = task_operands(rng, *shape)
    dtypes = (torch.float4_e2m1fn_x2,) * 2 + (torch.float8_e4m3fn,) * 2 + (torch.float16,)
    a, b, sfa, sfb, c = (
        torch.from_numpy(array).to(device).view(dtype).permute(1, 2, 0)
        for array, dtype in zip(arrays, dtypes, strict=True)
    )
    assert nvfp4.gpumode.custom_kernel((a, b, sfa, sfb, None, None, c)) is c
    assert_meets(expected, c[:, 0].T.cpu().numpy())


@pytest.mark.gpu
def test_one_launch_on_the_current_stream_and_no_copy(gpu, rng):
    torch = pytest.importorskip("torch")
    arrays, expected = task_operands(rng, 128, 256, 2)
    a, b, sfa, sfb, c = (torch.from_numpy(array).cuda().permute(1, 2, 0) for array in arrays)
    data, stream = (a, b, sfa, sfb, None, None, c), torch.cuda.Stream()
    nvfp4.gpumode.custom_kernel(data).fill_(np.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph = nvfp4._driver.Graph(gpu, stream.cuda_stream, lambda: nvfp4.gpumode.custom_kernel(data))
        assert graph.nodes == 1
        assert c.isnan().all()
        graph.replay()
        assert_meets(expected, c[:, 0].T.cpu().numpy())


def test_a_wrongly_shaped_c(rng):
    a, b, sfa, sfb, c = (array.transpose(1, 2, 0) for array in task_operands(rng, 128, 256, 2)[0])
    with pytest.raises(ValueError, match=r"c must have shape \(128, 1, 2\), got \(127, 1, 2\)"):
        nvfp4.gpumode.custom_kernel((a, b, sfa, sfb, None, None, c[1:]))
