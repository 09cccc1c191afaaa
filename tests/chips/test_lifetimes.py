"""Memory that a call allocates for itself is not freed under its kernel."""

import numpy as np
from cuda.bindings import driver

import nvfp4
from nvfp4 import _driver


def test_uploaded_moments_outlive_the_kernel_on_a_given_stream(stand_in, monkeypatch):
    """The caller cannot keep nvfp4's own copy of them alive, and cuMemFree does not promise to wait."""
    stand_in("H100")
    dense = nvfp4.empty((3, 32), np.float32)
    stream = _driver.Stream(_driver.get_device(0))
    calls = []

    def watch(name):
        function = getattr(driver, name)
        patch.setattr(driver, name, lambda first, *rest: calls.append((name, first)) or function(first, *rest))

    with monkeypatch.context() as patch:
        for name in "cuLaunchKernelEx", "cuStreamSynchronize", "cuMemFree":
            watch(name)
        _kept = nvfp4.quantize(dense, global_scale=1.0, moments=np.ones((2, 16, 16)), stream=stream)
    names = [name for name, _ in calls]
    assert ("cuStreamSynchronize", stream.handle) in calls[names.index("cuLaunchKernelEx") : names.index("cuMemFree")]
