"""One batch in the middle of generation: its tokens so far, and the model's key-value cache."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer

from detalign.common.errors import InputError
from detalign.common.private_api import attention_of
from detalign.data.images.ids import has_images, model_ids
from detalign.data.packing.images import ImageLayout
from detalign.generation.shared_starts import can_share_starts, shared_starts
from detalign.methods.records import Ids
from detalign.models.classes import is_multimodal
from detalign.models.projection import in_compute_dtype
from detalign.models.stages.stage import stage_of
from detalign.models.vision.encoder import encoder_of
from detalign.models.vision.showing import ShownImages

_MASK_ALIGNMENT = 16
"""CUDA's kernel copies a mask whose rows do not start at a multiple of this."""


class _PreallocatedLayer(DynamicLayer):
    """transformers' layer copies all its keys and values at every token. This one writes the new ones in place."""

    def __init__(self, prompts: Any, answers: int, room: int) -> None:
        super().__init__()
        self.is_initialized, self.device = True, prompts.keys.device
        length = prompts.keys.shape[2]
        self._buffers = []
        for states in (prompts.keys, prompts.values):
            # With fp32 weights the states are in fp32, and autocast would round all of them again at each token.
            shape = len(states), answers, states.shape[1], length + room, states.shape[3]
            buffer = states.new_empty(shape, dtype=in_compute_dtype(states[:0]).dtype)
            buffer[:, :, :, :length] = states[:, None]
            self._buffers.append(buffer.flatten(0, 1))
        self._expose(len(self._buffers[0]), length)

    def _expose(self, rows: int, length: int) -> None:
        self.keys, self.values = (buffer[:rows, :, :length] for buffer in self._buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        length = self.keys.shape[2]
        self._expose(len(key_states), length + key_states.shape[2])
        self.keys[:, :, length:], self.values[:, :, length:] = key_states, value_states
        return self.keys, self.values

    def move_rows(self, sources: Tensor, targets: Tensor, rows: int) -> None:
        for states in (self.keys, self.values):
            states[targets] = states[sources]
        self._expose(rows, self.keys.shape[2])


def _image_layout(prompts: Sequence[Ids]) -> ImageLayout | None:
    if not any(map(has_images, prompts)):
        return None
    width = max(map(len, prompts))
    indices = [np.arange(-len(prompt), 0) + row * width for row, prompt in enumerate(prompts, 1)]
    return ImageLayout(prompts, indices, len(prompts) * width)


class Decoding:
    """Prompts are padded on the left. After a `forward`, `logits` holds each row's for its next token."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Ids],
        answers: int,
        room: int,
        limit: int | None,
        device: torch.device,
        wrapper: Any = None,
        shares_starts: bool = False,
    ) -> None:
        """Computes each prompt once, then repeats it as `answers` neighbouring rows with `room` for new tokens.

        With a `wrapper`, the model is called through that.
        """
        self._model, self._call, self._device = model, wrapper or model, device
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._length = max(map(len, prompts))
        ids = torch.zeros(len(prompts), self._length + room, dtype=torch.long)
        mask = torch.ones_like(ids)
        for row, prompt in enumerate(prompts):
            ids[row, self._length - len(prompt) : self._length] = torch.tensor(model_ids(prompt))
            mask[row, : self._length - len(prompt)] = 0
        # A finished row may be run on beside the others, and must stay within a table of positions.
        positions = (mask.cumsum(1) - 1).clamp(min=0, max=limit and limit - 1)
        self._ids, self._mask, self._positions = (tensor.to(device) for tensor in (ids, mask, positions))
        self._is_padded = [len(prompt) < self._length for prompt in prompts for _ in range(answers)]
        self._additive_mask: Tensor | None = None
        self._cache: Any = None
        # Also without an image, since a sharded encoder runs on all ranks if it runs on one.
        self._shown = ShownImages(model, _image_layout(prompts), device) if encoder_of(model) else None
        self._unseen = 1
        if shares_starts and can_share_starts(model) and (shared := shared_starts(prompts)):
            starts = Decoding(model, shared.starts, 1, 0, limit, device, wrapper, shares_starts)
            self._cache, self._unseen = shared.cache(starts.cache, prompts), shared.tail
            del starts
        self.forward()
        self._unseen = 1
        self._go_on_after_images()
        self._repeat(answers, room)

    @property
    def cache(self) -> Any:
        return self._cache

    def forward(self) -> None:
        stage = stage_of(self._model)
        with stage.filled_cache(self._cache) if stage else contextlib.nullcontext():
            output = self._run()
        self.logits: Tensor = output.logits[:, -1]
        # A model whose state cannot be reordered by row computes whole sequences again for each token.
        self._cache = output.get("cache") if hasattr(output.get("cache"), "reorder_cache") else None

    def _run(self) -> Any:
        seen = slice(0, self._length)
        optional = {"position_ids": self._positions[:, seen], "logits_to_keep": 1}
        inputs = self._model.prepare_inputs_for_generation(
            self._ids[:, seen],
            next_sequence_length=None if self._cache is None else self._unseen,
            cache=self._cache,
            attention_mask=self._mask[:, seen],
            is_first_iteration=self._cache is None,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        if self._additive_mask is not None:
            inputs["attention_mask"] = self._additive_mask[..., seen] if any(self._is_padded) else None
        return self._call(**inputs, **({"shown": self._shown} if self._shown else {}), return_dict=True)

    def _go_on_after_images(self) -> None:
        """From here on the cache stands for them. In three dimensions, an image takes fewer positions than tokens."""
        shown, self._shown = self._shown, None
        if shown and shown.layout and self._cache is None:
            raise InputError(f"{self._model.name_or_path} keeps no key-value cache, which answers to images need.")
        if shown and shown.positions is not None:
            in_sequence, *in_space = shown.positions.reshape(4, len(self._ids), -1).max(2)
            self._positions += torch.from_numpy(np.max(in_space, 0) - in_sequence).to(self._device)[:, None]

    def _prepare_mask(self) -> None:
        """Else the model builds it for each token, waiting for the device, and each layer converts it."""
        model, layers = self._model, self._cache.layers
        if not (layers and all(isinstance(layer, _PreallocatedLayer) for layer in layers)):
            return
        if model.is_backend_compatible() and not is_multimodal(model.config) and attention_of(model) == "sdpa":
            hidden = pad(self._mask, (0, -self._mask.shape[1] % _MASK_ALIGNMENT))[:, None, None] == 0
            self._additive_mask = torch.zeros_like(hidden, dtype=layers[0].keys.dtype).masked_fill(hidden, -torch.inf)

    def _select(self, rows: Tensor) -> None:
        self._ids, self._mask, self._positions, self.logits = (
            tensor[rows] for tensor in (self._ids, self._mask, self._positions, self.logits)
        )

    def _repeat(self, answers: int, room: int) -> None:
        rows = torch.arange(len(self._ids), device=self._device).repeat_interleave(answers)
        self._select(rows)
        if type(self._cache) is DynamicCache:
            for index, layer in enumerate(self._cache.layers):
                if type(layer) is DynamicLayer and layer.get_seq_length() and layer.keys.ndim == 4:
                    self._cache.layers[index] = _PreallocatedLayer(layer, answers, room)
                else:
                    layer.reorder_cache(rows)
            self._prepare_mask()
        elif self._cache is not None:
            self._cache.reorder_cache(rows)

    def keep(self, rows: list[int]) -> list[int]:
        """Drops all other rows. Returns the old index of each row: the last ones fill the gaps, so that few move."""
        kept = set(rows)
        gaps, movers = [row for row in range(len(rows)) if row not in kept], [row for row in rows if row >= len(rows)]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(row, row) for row in range(len(rows))]
        indices = torch.tensor([*order, *movers, *gaps]).to(self._device, non_blocking=True)
        selected, sources, targets = indices.split([len(order), len(gaps), len(gaps)])
        self._select(selected)
        self._is_padded = [self._is_padded[row] for row in order]
        if self._additive_mask is not None:
            self._additive_mask = self._additive_mask[selected]
        if type(self._cache) is DynamicCache:
            for layer in self._cache.layers:
                if isinstance(layer, _PreallocatedLayer):
                    layer.move_rows(sources, targets, len(order))
                else:
                    layer.reorder_cache(selected)
        elif self._cache is not None:
            self._cache.reorder_cache(selected)
        return order

    def append(self, tokens: Tensor) -> None:
        self._ids[:, self._length] = tokens
        self._length += 1


class VirtualTokenDecoding(Decoding):
    """For a PEFT model with a tuned prompt or prefix. It computes whole sequences, through PEFT's forward."""

    def forward(self) -> None:
        seen = slice(0, self._length)
        self.logits = self._model(input_ids=self._ids[:, seen], attention_mask=self._mask[:, seen]).logits[:, -1]
