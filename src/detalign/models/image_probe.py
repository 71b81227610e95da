"""Checks that a model reads images in our layouts as it does in its own forward pass, fed by its own processor.

It runs when a model is first about to get an image, so text alone never pays for it.
"""

import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detalign.common.errors import DetalignError, InputError
from detalign.common.terminal import notice
from detalign.data.images.ids import has_images, images_in
from detalign.data.images.image import Image
from detalign.data.images.processor import Processor, processor_of
from detalign.methods.records import Answer, Example, Examples, ExampleStream, Ids
from detalign.models.attention.check import machine_epsilon, summary_of
from detalign.models.forward import BatchLayout, has_virtual_tokens
from detalign.models.rounding import RoundingBaseline
from detalign.models.scorer import Scorer
from detalign.models.vision.encoder import encoder_of

_FIRST_EXAMPLES = 64
_ANSWER = "The first is wider than it is high, and the second is not. Both are made of a few patches of colour."


def prepare_for_images(scorer: Scorer, train: Examples | ExampleStream, tokenizer: Any) -> None:
    """At a trial's start, so that a refusal comes at once. Images that come later are found when they do."""
    if getattr(scorer.transformer, "train_vision", False):
        probe_images(scorer, processor_of(tokenizer))
    elif not isinstance(train, ExampleStream):
        expect_images(scorer, (train[index] for index in range(min(len(train), _FIRST_EXAMPLES))))


def expect_images(scorer: Scorer, examples: Iterable[Example]) -> None:
    """All ranks must call it with the same examples, before any of them is planned or scored."""
    expect_images_in(scorer, (ids for one in examples for ids in (one.prompt, *(a.ids for a in one.answers))))


def expect_images_in(scorer: Scorer, sequences: Iterable[Ids]) -> None:
    encoder = encoder_of(scorer.transformer)
    if not (encoder and encoder.filler) and (ids := next(filter(has_images, sequences), None)) is not None:
        probe_images(scorer, images_in(ids)[0].image.processor)


def probe_images(scorer: Scorer, processor: Processor) -> None:
    """Switches the scorer to a slower layout if its own is not exact with images. All ranks must call it."""
    name, encoder = scorer.transformer.name_or_path, encoder_of(scorer.transformer)
    if scorer.stage:
        raise InputError(
            "Pipeline stages cannot take images, since only the first holds the encoder and later ones need its "
            "output. Remove `pp_size`, and use deepspeed_configs/zero3.json or `fsdp: true`."
        )
    if not encoder:
        raise InputError(f"{name} cannot see images: it has no vision encoder.")
    if has_virtual_tokens(scorer.model):
        raise InputError("An adapter that tunes a prompt or a prefix cannot take images.")
    case, before = _Case(scorer, processor), scorer.layout
    slower = [BatchLayout()] * before.packed + [BatchLayout(own_head=True)] * (not before.own_head)
    with scorer.evaluating():
        own = RoundingBaseline(scorer, case.own_scores)
        exact = next((one for one in (before, *slower) if not (failure := case.failure(one, own))), None)
    if not exact:
        raise InputError(
            f"detalign cannot show images to {name}, since {failure}. docs/models.md lists what is tested."
        )
    if exact is not before:
        reason = "packing is not exact for this model's images"
        if before.packed and (before.required or scorer.placement.sequence_group):
            raise InputError(
                f"The packed layout cannot be used, since {reason}. Use `packing: auto` without `sp_size`."
            )
        if before.packed:
            notice(f"Using the padded layout, since {reason}.")
        exact = dataclasses.replace(exact, fallback=reason if before.packed else before.fallback)
    scorer.use(exact)
    encoder.filler = case.image


def _picture(seed: int, size: tuple[int, int]) -> Image:
    from PIL import Image as pillow

    colours, file = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8), io.BytesIO()
    pillow.fromarray(colours).resize(size, pillow.Resampling.NEAREST).save(file, "PNG")
    return Image.of_bytes(file.getvalue())


class _Case:
    """One answer to two images. In our row it follows another answer, and the same text with the images swapped."""

    def __init__(self, scorer: Scorer, processor: Processor) -> None:
        if getattr(processor.loaded.image_processor, "do_image_splitting", False):  # however small, into 17 tiles
            processor = dataclasses.replace(processor, kwargs=processor.kwargs | {"do_image_splitting": False})
        self._scorer, self._processor, self._calls = scorer, processor, 0
        pictures = _picture(0, (128, 96)), _picture(1, (64, 160))
        prompts = [self._prompt(order) for order in (pictures, pictures[::-1])]
        self.image = images_in(prompts[0][0])[0].image
        (swapped, _), (prompt, self._inputs) = sorted(prompts, key=lambda one: one[0].tobytes())
        words = np.array(processor.loaded.tokenizer.encode(_ANSWER, add_special_tokens=False)[:32], np.int32)
        other, self._answer = sorted((words, words[::-1].copy()), key=np.ndarray.tobytes)
        self._examples = [
            Example(swapped, (Answer.trained(self._answer),)),
            Example(prompt, (Answer.trained(other), Answer.trained(self._answer))),
        ]

    def _prompt(self, images: Sequence[Image]) -> tuple[Ids, dict[str, Any]]:
        """Our ids, and all that the processor gives."""
        processor, marker = self._processor, self._processor.loaded.image_token
        inputs = processor.loaded(
            images=[[image.decode() for image in images]],
            text=[f"Compare {marker} with {marker} please."],
            add_special_tokens=False,
            return_tensors="pt",
            **processor.call_kwargs,
        )
        return processor.marked(inputs["input_ids"][0].numpy().astype(np.int32), images), dict(inputs)

    def own_scores(self) -> list[Tensor]:
        scorer, placement, answer = self._scorer, self._scorer.placement, torch.from_numpy(self._answer).long()[None]
        inputs, length = dict(self._inputs), self._inputs["input_ids"].shape[1]
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            more = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
            inputs[name] = torch.cat([inputs[name], more], 1)
        if self._calls:  # the later calls measure rounding noise, of which the encoder adds its own
            epsilon, pixels = machine_epsilon(placement.compute_dtype, placement.device), inputs["pixel_values"]
            noise = torch.rand(pixels.shape, generator=torch.Generator().manual_seed(self._calls))
            inputs["pixel_values"] = pixels * (1 + epsilon * (2 * noise - 1))
        self._calls += 1
        # ZeRO-3 has hooks on the outermost module, which may be PEFT's.
        model: Any = scorer.model.module if placement.split.sharding == "zero3" else scorer.transformer
        autocast = torch.autocast(placement.device.type, placement.autocast, enabled=bool(placement.autocast))
        with scorer.own_attention(), autocast:
            logits = model(**{name: x.to(placement.device) for name, x in inputs.items()}, use_cache=False).logits[0]
        if scorer.is_reward_model:
            return [logits.float()]
        return [logits[length - 1 : -1].float().log_softmax(1).gather(1, answer.T.to(logits.device))[:, 0]]

    def failure(self, layout: BatchLayout, own: RoundingBaseline) -> str | None:
        scorer = self._scorer
        scorer.use(layout)
        try:
            scores = scorer(batch := scorer.batch(self._examples))
        except DetalignError:
            raise
        except Exception as error:  # all ranks run the same case, so all fail alike
            return f"its forward pass fails ({summary_of(error)})"
        found = scores.rewards[-1:] if scorer.is_reward_model else batch.by_answer(scores.logps)[-1]
        return None if own.difference([found]).is_rounding else "its scores differ from those of its own forward pass"
