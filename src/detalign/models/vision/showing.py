"""Shows encoded images to a language model, in whichever layout its tokens are.

The model's own forward would find the placeholders by their id, which a sampled answer may hold too, and would encode
an image once for each sequence. So it is given text alone, and hooks put the features in.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detalign.data.packing.images import ImageLayout, Index
from detalign.models.attention.shared_keys import gather_tokens
from detalign.models.classes import body_of, decoder_of
from detalign.models.vision.encoder import Encoded, encoder_of

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class ShownImages:
    """The images of one forward call, which may make several passes. Its methods must be called inside that call."""

    def __init__(self, model: Any, layout: ImageLayout | None, device: torch.device) -> None:
        self._model, self.layout, self._device = model, layout, device

    @functools.cached_property
    def _encoded(self) -> list[Encoded]:
        encoder = encoder_of(self._model)
        assert encoder or not self.layout, "`expect_images` refuses a model that cannot see"
        return encoder(self.layout.images if self.layout else []) if encoder else []

    @functools.cached_property
    def positions(self) -> Index | None:
        """[4, tokens]: each token's place in its sequence, then in time, height and width. None for most models."""
        if not (self.layout and hasattr(body := body_of(self._model), "get_rope_index")):
            return None
        grids = {image: encoded.grid for image, encoded in zip(self.layout.images, self._encoded, strict=False)}
        found = np.zeros((4, len(self.layout.features)), np.int64)
        for ids, indices, images in self.layout.sequences:
            found[:, indices] = np.arange(len(ids))
            if images:
                in_space, _ = body.get_rope_index(
                    input_ids=torch.from_numpy(ids).long()[None],
                    mm_token_type_ids=torch.from_numpy(self.layout.features[indices] >= 0).long()[None],
                    image_grid_thw=torch.cat([grids[image] for image in images]),  # type: ignore[misc]
                )
                found[1:, indices] = in_space[:, 0].numpy()
        return found

    @contextlib.contextmanager
    def in_pass(self, tokens: Index, packed: bool) -> Iterator[dict[str, Tensor]]:
        """Goes around a pass over the tokens with these indices, [rows, width]. Gives more arguments for the model."""
        if not self._encoded:
            yield {}
            return
        numbers = self.layout.features[tokens] if self.layout else np.full(tokens.shape, -1)
        is_image, places = self._tensor(numbers >= 0), self._tensor(np.flatnonzero(numbers >= 0))
        # With no placeholder in this pass it is empty, and still leads the backward pass through the encoder.
        chosen = self._tensor(numbers[numbers >= 0])
        first, *later = gather_tokens(torch.cat([one.features for one in self._encoded]), chosen).unbind(1)

        def replace_embeddings(module: Any, args: Any, embedded: Tensor) -> Tensor:
            return embedded.flatten(0, 1).index_copy(0, places, first.to(embedded.dtype)).view_as(embedded)

        def add_in_later_layers(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"visual_pos_masks": is_image, "deepstack_visual_embeds": later}

        arguments = {} if self.positions is None else {"position_ids": self._tensor(self.positions[:, tokens])}
        if self.layout and not packed:  # from these a model builds masks under which an image sees all of itself
            accepted = inspect.signature(body_of(self._model).forward).parameters
            arguments |= {name: is_image.long() for name in _TOKEN_TYPES if name in accepted}
        with contextlib.ExitStack() as hooks:
            embeddings = self._model.get_input_embeddings()
            hooks.enter_context(embeddings.register_forward_hook(replace_embeddings, prepend=True))
            if later:
                decoder = decoder_of(self._model)
                hooks.enter_context(decoder.register_forward_pre_hook(add_in_later_layers, with_kwargs=True))
            yield arguments

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
