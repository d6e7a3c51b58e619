"""Conversion of users' arrays, tensors and DataFrames to NumPy, without importing torch."""

import numpy as np


def convert_to_array(value: object, name: str) -> np.ndarray:
    """Return `value` as an array of real numbers or booleans. `name` is its parameter, for error messages."""
    if detach := getattr(value, "detach", None):  # a tensor, which may be on a GPU or in bfloat16
        value = detach().cpu().float()
    try:
        array = np.asarray(value)
        if array.dtype.hasobject:  # such as pandas' nullable columns
            array = array.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}.") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} has the dtype {array.dtype}; expected real numbers.")
    return array
