"""Rounding to 8 bits: whole numbers from -127 to 127, times a scale that many of them share."""

import numpy as np

LARGEST = 127
SMALLEST_RANGE = 2.0**-100  # Smaller numbers are scaled as if this were the largest among them.


def largest(weights: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """The largest magnitude of each of `count` owners. `owners` broadcasts to each weight's."""
    shared = tuple(axis for axis, size in enumerate(owners.shape) if size == 1)
    magnitudes = np.abs(weights, dtype=np.float32).max(shared, keepdims=True, initial=0)
    found = np.zeros(count, np.float32)
    np.maximum.at(found, np.broadcast_to(owners, magnitudes.shape).ravel(), magnitudes.ravel())
    return found


def quantized(weights: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The whole numbers, and a scale for each owner."""
    ranges = np.maximum(largest(weights, owners, count), np.float32(SMALLEST_RANGE))
    scales = ranges / np.float32(LARGEST)
    return np.rint(weights / scales[owners]).astype(np.int8), scales
