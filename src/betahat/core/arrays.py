"""Names for the array types that the layers exchange."""

from typing import Any

from numpy.typing import NDArray

# The element types are for the reader: NumPy's own annotations lose them at most operations.
type Array = NDArray[Any]
type Floats = NDArray[Any]
type Ints = NDArray[Any]
type Mask = NDArray[Any]
