"""A micro-batch of examples as tensors, in the packed or the padded layout."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detalign.data.identity import prefix_identity
from detalign.data.images.ids import has_images, model_ids
from detalign.data.packing.images import ImageLayout, Index
from detalign.methods.records import Answer, Example, Ids


class Span(NamedTuple):
    """The tokens that one sequence adds to a packed row. They attend to the `shared` ones and to each other."""

    shared: int
    new: int


class PackedRow:
    """Sequences laid out as a prefix tree, depth first: tokens with which several of them start are computed once."""

    def __init__(self, sequences: Sequence[Ids], multiple: int = 1) -> None:
        self.token_indices: list[Index] = [np.empty(0, np.int64)] * len(sequences)
        """For each sequence, where its tokens are in the row."""
        self.spans: list[Span] = []
        self.length = 0
        paths = []
        path = np.empty(0, np.int64)
        for index, shared in _shared_starts(sequences):
            new = len(sequences[index]) - shared
            path = self.token_indices[index] = np.concatenate(
                [path[:shared], np.arange(self.length, self.length + new)]
            )
            if new:
                self._add(Span(shared, new))
                paths.append(path)
        self.useful = self.length
        if padding := -self.length % multiple:
            paths.append(np.arange(self.length, self.length + padding))
            self._add(Span(0, padding))

        self.keys: Index = np.concatenate(paths)
        """The token indices that each span attends to, one span after another."""
        self.positions: Index = np.concatenate([np.arange(shared, shared + new) for shared, new in self.spans])
        self.ends: Index = np.zeros(self.length, np.int64)
        """A token is seen from itself up to this index, since all that continue it follow it in the row."""
        for path in paths:
            self.ends[path] = path[-1] + 1
        self.image_blocks: list[tuple[int, Index]] = []
        """As `ImageLayout.blocks` gives them."""
        self.masks: dict[Any, Any] = {}
        """What a kernel builds from the row in the first layer, and reuses in the others."""

    def _add(self, span: Span) -> None:
        self.spans.append(span)
        self.length += span.new

    def in_chunks(self, size: int | None) -> "PackedRow":
        """The same tokens, with `spans` and `keys` for attention that stays within chunks of each sequence."""
        if not size or self.positions.max() < size:
            return self
        if ("chunks", size) not in self.masks:
            cut, keys, start = copy.copy(self), [], 0
            cut.spans, cut.masks = [], {}
            for shared, new in self.spans:
                edges = [shared, *range(shared - shared % size + size, shared + new, size), shared + new]
                for first, end in itertools.pairwise(edges):
                    cut.spans.append(Span(first % size, end - first))
                    keys.append(self.keys[start + first - first % size : start + end])
                start += shared + new
            cut.keys = np.concatenate(keys)
            self.masks["chunks", size] = cut
        return self.masks["chunks", size]


def group_by_length(lengths: Sequence[int], spare_padding: int | None) -> list[list[int]]:
    """Indices in groups that need at most so many tokens of padding each. None makes one group."""
    if spare_padding is None:
        return [list(range(len(lengths)))]
    groups: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and (padding := padding + lengths[groups[-1][0]] - lengths[index]) <= spare_padding:
            groups[-1].append(index)
        else:
            groups.append([index])
            padding = 0
    return [sorted(group) for group in groups]


def _shared_starts(sequences: Sequence[Ids]) -> list[tuple[int, int]]:
    """The sequences in sorted order, each with the count of tokens that it shares with the one before."""
    starts = []
    before: Ids = np.empty(0, np.int32)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        ids = sequences[index]
        overlap = min(len(ids), len(before))
        differences = np.flatnonzero(ids[:overlap] != before[:overlap])
        starts.append((index, int(differences[0]) if len(differences) else overlap))
        before = ids
    return starts


def answer_key(example: Example, answer: Answer) -> tuple[bytes, ...]:
    return prefix_identity(example.prompt).tobytes(), answer.ids.tobytes(), answer.weights.tobytes()


def _answers_of(examples: Sequence[Example], distinct: bool) -> tuple[list[tuple[Ids, Answer]], Index]:
    """Answers after their prompts, and for each of the examples' answers its place among them.

    The pairs of a ranked list repeat each answer many times, and a packed row holds it once.
    """
    answers: list[tuple[Ids, Answer]] = []
    known: dict[tuple[bytes, ...], int] = {}
    places = []
    for example in examples:
        for answer in example.answers:
            places.append(known.setdefault(answer_key(example, answer), len(answers)) if distinct else len(answers))
            if places[-1] == len(answers):
                answers.append((example.prompt, answer))
    return answers, np.array(places, np.int64)


def _sequences(answers: list[tuple[Ids, Answer]]) -> list[Ids]:
    return [np.concatenate([prompt, answer.ids], dtype=np.int32) for prompt, answer in answers]


def _identities(answers: list[tuple[Ids, Answer]]) -> list[Ids]:
    """As `_sequences`, with each prompt's identity in place of its ids. These decide which tokens are shared."""
    return _sequences([(prefix_identity(prompt), answer) for prompt, answer in answers])


def packed_length(examples: Sequence[Example]) -> int:
    sequences = _identities(_answers_of(examples, distinct=True)[0])
    return sum(len(sequences[index]) - shared for index, shared in _shared_starts(sequences))


def padded_length(examples: Sequence[Example]) -> int:
    lengths = [len(example.prompt) + len(answer.ids) for example in examples for answer in example.answers]
    return len(lengths) * max(lengths)


def _padded_layout(lengths: list[int], spare_padding: int | None) -> tuple[list[tuple[int, int]], list[Index]]:
    starts: dict[int, int] = {}
    shapes, start = [], 0
    for group in group_by_length(lengths, spare_padding):
        width = max(lengths[index] for index in group)
        shapes.append((len(group), width))
        starts |= {index: start + number * width for number, index in enumerate(group)}
        start += len(group) * width
    return shapes, [starts[index] + np.arange(length) for index, length in enumerate(lengths)]


def _arrays_of(examples: Sequence[Example], is_token: NDArray[np.bool_]) -> dict[str, NDArray[np.float32]]:
    """Equal answers share their tokens in a packed row, and may still differ in these."""
    answers = [answer for example in examples for answer in example.answers]
    arrays = {name: np.zeros(is_token.shape, np.float32) for name in answers[0].arrays}
    for name, values in arrays.items():
        values[is_token] = np.concatenate([answer.arrays[name][answer.weights != 0] for answer in answers])
    return arrays


class Batch:
    """Not a dataclass, because FSDP rebuilds those and casts the tensors in them.

    A token index points into the flattened `input_ids`. Answers are numbered through all examples, in order.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        packed: bool,
        device: torch.device | str,
        pad_id: int = 0,
        multiple: int = 1,
        spare_padding: int | None = None,
    ) -> None:
        self.spare_padding = spare_padding
        found, places = _answers_of(examples, distinct=packed)
        sequences = _sequences(found)
        self.row = PackedRow(_identities(found), multiple) if packed else None
        if self.row:
            shapes, indices = [(1, self.row.length)], self.row.token_indices
        else:
            shapes, indices = _padded_layout(list(map(len, sequences)), spare_padding)
        self.shapes = shapes
        """Of the forward passes: the packed row, or each group of sequences that are padded to one length."""
        shape = shapes[0] if len(shapes) == 1 else (1, sum(rows * width for rows, width in shapes))
        all_indices = np.concatenate(indices)
        ids = np.full(shape, pad_id, np.int64)
        all_ids = np.concatenate(sequences)
        ids.flat[all_indices] = model_ids(all_ids)
        self.images = ImageLayout(sequences, indices, ids.size) if has_images(all_ids) else None
        if self.row and self.images:
            self.row.image_blocks = self.images.blocks()

        answers = [(len(prompt), answer) for prompt, answer in found]
        trained = [np.flatnonzero(answer.weights) for _, answer in answers]
        offsets = [start + tokens for (start, _), tokens in zip(answers, trained, strict=True)]
        predicted = np.concatenate([sequence[at] for sequence, at in zip(indices, offsets, strict=True)])
        predictors = np.concatenate([sequence[at - 1] for sequence, at in zip(indices, offsets, strict=True)])
        distinct, first, target_of_token = np.unique(predicted, return_index=True, return_inverse=True)

        # Laid out as [answers, trained tokens], so that a sum over an answer needs no atomic adds.
        counts = np.array([len(tokens) for tokens in trained])
        is_token = np.arange(counts.max()) < counts[:, None]
        targets, weights = np.zeros(is_token.shape, np.int64), np.zeros(is_token.shape, np.float32)
        targets[is_token] = target_of_token
        weights[is_token] = np.concatenate([a.weights[at] for (_, a), at in zip(answers, trained, strict=True)])

        def tensor(array: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        self.input_ids = tensor(ids)
        self.position_ids = tensor(self.row.positions[None]) if self.row else None
        repeats = np.repeat(np.bincount(places), list(map(len, sequences)))
        self.uses = tensor(np.bincount(all_indices, repeats, ids.size).astype(np.int64).reshape(shape))
        """How many sequences each token belongs to: 0 for padding, more than 1 where it is shared."""
        self.predictors = predictors[first]
        """For each distinct target, the index of the token whose hidden state predicts it."""
        self.target_ids = ids.flat[distinct]
        self.last_indices = np.array([sequence[-1] for sequence in indices])[places]
        self.targets = tensor(targets[places])
        """[answers, trained tokens]: which distinct target each is."""
        self.weights = tensor(weights[places])
        """[answers, trained tokens], 0 past an answer's last."""
        self.is_token = is_token[places]
        self.arrays = {name: tensor(values) for name, values in _arrays_of(examples, self.is_token).items()}
        """The answers' `arrays`, laid out as `weights` is."""
        self.useful_tokens = self.row.useful if self.row else packed_length(examples)
        self.computed_tokens = ids.size

    def by_pass(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        """From the shape of `input_ids` to those of `shapes`."""
        parts = tokens.flatten().split([rows * width for rows, width in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def by_answer(self, values: torch.Tensor) -> list[torch.Tensor]:
        """From [answers, trained tokens] to a tensor for each answer."""
        return [row[:count] for row, count in zip(values, self.is_token.sum(1), strict=True)]
