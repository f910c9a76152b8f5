"""Running means that do not depend on how their values were batched."""

from collections import Counter, defaultdict

import torch
from accelerate.utils import gather_object
from torch import Tensor

from lmbase.devices import to_host


class MetricAccumulator:
    """Sums stay on the device until they are read, so that adding one never makes the host wait."""

    def __init__(self) -> None:
        self._unread: list[tuple[str, Tensor]] = []
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add(self, values: dict[str, Tensor]) -> None:
        """Each tensor holds one value for each pair, or for each token, that its mean is over."""
        for name, tensor in values.items():
            self._unread.append((name, tensor.detach().sum(dtype=torch.float32)))
            self._counts[name] += tensor.numel()

    def add_number(self, name: str, value: float) -> None:
        self._sums[name] += float(value)
        self._counts[name] += 1

    def read(self, *others: Tensor) -> list[Tensor]:
        """Brings the sums to the host. Other fp32 tensors may come in the same copy, and are returned."""
        found = to_host([*others, *(total for _, total in self._unread)])
        for (name, _), total in zip(self._unread, found[len(others) :], strict=True):
            self._sums[name] += total.item()
        self._unread = []
        return found[: len(others)]

    def merge(self, other: "MetricAccumulator") -> None:
        other.read()
        self._counts.update(other._counts)
        for name, total in other._sums.items():
            self._sums[name] += total

    def means(self) -> dict[str, float]:
        """Over all processes, each of which must call it."""
        self.read()
        everyone = MetricAccumulator()
        for share in gather_object([self]):
            everyone.merge(share)
        return {name: total / everyone._counts[name] for name, total in everyone._sums.items()}
