import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from nvfp4._core.view import View


@given(st.data())
def test_array_views_index_like_numpy(data):
    array = np.arange(120).reshape(4, 5, 6)
    key = data.draw(basic_indices(array.shape, allow_newaxis=True))
    np.testing.assert_array_equal(View.of_numpy(array)[key].as_numpy(), array[key], strict=True)
