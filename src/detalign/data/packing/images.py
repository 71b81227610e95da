"""Where a batch's images stand among its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detalign.data.images.ids import TokenizedImage, images_in, model_ids
from detalign.methods.records import Ids

Index = NDArray[np.int64]


class PlacedSequence(NamedTuple):
    ids: Ids
    """The model's own."""
    indices: Index
    images: list[TokenizedImage]


class ImageLayout:
    """An index points into the batch's flattened ids. Not a dataclass, for the reason that Batch is not."""

    def __init__(self, sequences: Sequence[Ids], indices: Sequence[Index], size: int) -> None:
        self.sequences: list[PlacedSequence] = []
        self.features: Index = np.full(size, -1)
        """For each token, its number among the features of `images`, or -1 for text."""
        starts: dict[TokenizedImage, int] = {}
        count = 0
        for ids, own in zip(sequences, indices, strict=True):
            placed = images_in(ids)
            for image, positions in placed:
                if image not in starts:
                    starts[image], count = count, count + image.count
                self.features[own[positions]] = starts[image] + np.arange(image.count)
            self.sequences.append(PlacedSequence(model_ids(ids), own, [one.image for one in placed]))
        self.images = list(starts)
        """Each once, however many sequences show it."""

    def blocks(self) -> list[tuple[int, Index]]:
        """Each unbroken run of placeholders once: its length, and the indices of its sequence up to its end."""
        found = {}
        for _, indices, _ in self.sequences:
            edges = np.flatnonzero(np.diff(self.features[indices] >= 0, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2).tolist():
                found[indices[start]] = end - start, indices[:end]
        return list(found.values())
