"""Opens a trial's reference or teacher, and refuses one that cannot read the policy's tokens. It reads no weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from detalign.common.errors import InputError
from detalign.common.terminal import warn
from detalign.config.hyperparameters import Hyperparameters
from detalign.data.images.processor import Processor
from detalign.data.tokenize.template import ChatTemplate
from detalign.methods.base import FrozenModel
from detalign.models.loading.opening import Opened, open_model, own_processor
from detalign.models.loading.quantization import DEQUANTIZED, published_method
from detalign.runtime.distributed import ranks
from detalign.runtime.sources import resolve


@contextlib.contextmanager
def naming_its_setting(wanted: FrozenModel) -> Iterator[None]:
    """So that a refusal of this model is not taken for one of the policy."""
    try:
        yield
    except InputError as error:
        if not wanted.name:
            raise
        raise InputError(f"`{wanted.setting}`: {error}") from None


def open_frozen(wanted: FrozenModel, hp: Hyperparameters, start: Opened, need_weights: bool = True) -> Opened:
    """It reads the policy's tokens, and so gets the policy's tokenizer. All ranks must call it."""
    if not (name := wanted.name):
        return start
    with naming_its_setting(wanted):
        source = ranks.local_rank_zero_first(lambda: resolve(name, hp.cache, need_weights=need_weights, pins=hp.pins))
        opened = open_model(source, start.trust_remote_code, how_to_trust=start.how_to_trust)
    if opened.is_reward_model:
        raise InputError(f"`{wanted.setting}`: {name} is a reward model. Name a causal language model.")
    ours = start.tokenizer.get_vocab()
    if wanted.divergence:
        _check_teacher_tokens(wanted, hp.model, start.tokenizer, opened.tokenizer)
    elif any(ours.get(token, index) != index for token, index in opened.tokenizer.get_vocab().items()):
        raise InputError(
            f"`{wanted.setting}`: {name} has another vocabulary than {hp.model}, so their log-probs cannot be "
            "compared. Name a model with the same tokenizer."
        )
    return replace(opened, tokenizer=start.tokenizer, attention=start.attention)


def _check_teacher_tokens(wanted: FrozenModel, student: str, ours: Any, theirs: Any) -> None:
    """Every token's probability is compared, so each id must be the same token in both."""
    mine, its = ({index: token for token, index in one.get_vocab().items()} for one in (ours, theirs))
    pads = {ours.pad_token_id, theirs.pad_token_id} - (mine.keys() & its.keys())  # one that was added is never written
    same_tokenizer = f"set `tokenizer_name: {wanted.name}`"
    if differing := [index for index in sorted((mine.keys() | its.keys()) - pads) if mine.get(index) != its.get(index)]:
        first = differing[0]
        in_teacher, in_student = (repr(one[first]) if first in one else "no token" for one in (its, mine))
        only_added = set(differing) <= {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}
        raise InputError(
            f"`{wanted.setting}`: {wanted.name} has another vocabulary than {student}. They differ in "
            f"{len(differing):,} of their ids: {first} is {in_teacher} for the teacher, and {in_student} for the "
            "student. Name a teacher with the same tokenizer."
            + f" Only added tokens differ, so the student can also take the teacher's: {same_tokenizer}."
            * only_added
        )
    if theirs.chat_template and ChatTemplate(theirs).sample() != ChatTemplate(ours).sample():
        warn(
            f"The teacher reads prompts in the student's chat template, which is not its own, and may predict worse "
            f"for that. To use the teacher's for both, {same_tokenizer}."
        )


def check_sees_alike(role: str, frozen: Opened, ours: Processor) -> None:
    """A reference or teacher gets the pixels that the policy's processor makes, so its own must make the same."""
    its = replace(own_processor(frozen.source, ours.trust_remote_code), kwargs=ours.kwargs)
    if not its.files:
        raise InputError(f"The data has images, and the {role} {frozen.name} cannot see. Name a {role} that can.")
    mine, theirs = (one.loaded.image_processor.to_dict() for one in (ours, its))
    if differing := sorted(key for key in mine.keys() | theirs.keys() if mine.get(key) != theirs.get(key)):
        raise InputError(
            f"The {role} {frozen.name} prepares images in another way than the model that is trained, and both must "
            f"see the same pixels. Their processors differ in: {', '.join(differing)}. Name another {role}, or give "
            "both the same values with `processor_kwargs`."
        )


def teacher_quantization(wanted: FrozenModel, opened: Opened) -> str | None:
    """What to quantize it to as it is read. An adapter runs as in its trial: on a quantized base, if it had one."""
    source = opened.source
    return wanted.quantization or (source.trained_with().get("quantization") if source.adapter else None)


def is_published_quantized(opened: Opened) -> bool:
    return published_method(opened.config) not in (None, *DEQUANTIZED)
