"""A digest of observed data, to tell whether two models explain the same values."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np


def _digest(ordered: np.ndarray) -> str:
    return hashlib.sha256((ordered + 0).astype(ordered.dtype.newbyteorder("<")).tobytes()).hexdigest()  # -0 + 0 is 0


@dataclass(frozen=True)
class Fingerprint:
    """Order, shape and names play no part in whether two fingerprints match."""

    names: tuple[str, ...]
    count: int
    discrete_count: int  # how many values have a probability mass and not a density
    single_precision: bool
    sha256_float64: str
    sha256_float32: str

    @classmethod
    def of(
        cls, data: Mapping[str, np.ndarray], discrete: Collection[str] = (), single_precision: bool = False
    ) -> "Fingerprint":
        values = np.sort(np.concatenate([np.zeros(0), *(np.ravel(value) for value in data.values())]).astype(float))
        with np.errstate(over="ignore"):
            coarse = values.astype(np.float32)
        masses = sum(int(np.size(data[name])) for name in discrete)
        # Fractions that single precision holds exactly have been through it, whatever their type is now.
        rounded = bool((coarse == values).all() and (values != np.round(values * 1024) / 1024).any())
        return cls(tuple(data), len(values), masses, single_precision or rounded, _digest(values), _digest(coarse))

    def matches(self, other: "Fingerprint") -> bool:
        if self.single_precision or other.single_precision:
            return self.sha256_float32 == other.sha256_float32
        return self.sha256_float64 == other.sha256_float64

    def __str__(self) -> str:
        names = ", ".join(f"'{name}'" for name in self.names)
        return f"{self.count} value{'s' * (self.count != 1)} of {names}" if self.names else "no observed variable"
