"""Hypothesis's strategies for spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
boxes = st.builds(
    lambda low, width, shape, dtype: spaces.Box(low, low + width, shape, dtype),
    st.integers(-100, 100),
    st.integers(1, 20),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.int64]),
)
multi_discretes = st.lists(st.tuples(st.integers(1, 4), st.integers(-3, 3)), min_size=1, max_size=3).map(
    lambda pairs: spaces.MultiDiscrete([size for size, _ in pairs], start=[start for _, start in pairs])
)
leaves = (
    boxes
    | multi_discretes
    | st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
    | st.builds(spaces.MultiBinary, st.integers(1, 3))
)
nests = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)
