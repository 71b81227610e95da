"""How the commands put a prompt to a model, and `detalign generate --prompt`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from detalign.common.errors import InputError
from detalign.common.terminal import notice, warn
from detalign.config.generation import Sampling
from detalign.config.tools import ToolSettings
from detalign.config.user_code import running_files_once
from detalign.data.conversation import BrokenRow, Conversation, Turn, Unusable
from detalign.data.images.image import Image
from detalign.data.layouts.images import filled
from detalign.data.prompts import Prompt
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.tokenizer import PLAIN, adds_bos
from detalign.data.tokenize.truncation import TOO_LONG, Limits
from detalign.generation.responses import respond
from detalign.generation.sampler import Sampler
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.toolbox import Toolbox
from detalign.methods.records import Ids
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import Opened


def encoder_of(opened: Opened) -> Encoder:
    """It truncates nothing. A language model with no chat template gets the plain one, as it would in training."""
    tokenizer = opened.tokenizer
    if opened.is_reward_model:
        opened.require_reward_model()
    elif not tokenizer.chat_template:
        warn(f"{opened.name} has no chat template, so it gets a plain one.")
        tokenizer.chat_template = "{{ bos_token }}" * adds_bos(tokenizer) + PLAIN
    return Encoder(tokenizer, Recipe("paired", Limits(opened.limit), reward=opened.is_reward_model))


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """A prompt that has a system turn keeps its own."""
    turns = prompt.conversation.prompt
    if not system or turns[0].role == "system":
        return prompt
    return replace(prompt, conversation=replace(prompt.conversation, prompt=[Turn("system", system), *turns]))


def answers(
    opened: Opened,
    texts: Sequence[str],
    images: Sequence[Image],
    system: str | None,
    sampling: Sampling,
    tools: ToolSettings,
) -> Iterator[str]:
    opened.require_language_model()
    encoder = encoder_of(opened)
    with running_files_once():
        agent = Agent(toolbox, encoder, opened.tokenizer, opened.name) if (toolbox := Toolbox.of(tools)) else None

    def encode(prompt: Prompt) -> Ids:
        try:
            return prompt.ids(encoder, sampling.max_new_tokens)
        except Unusable as reason:
            fix = f" It has only {opened.limit:,} positions. Shorten the prompt." * (str(reason) == TOO_LONG)
            raise InputError(f"{opened.name} cannot answer the prompt: {reason}.{fix}") from None

    try:
        asked = [Conversation(filled([Turn("user", text)], list(images)), []) for text in texts]
    except BrokenRow as error:
        raise InputError(f"`--prompt`: {error}") from None
    prompts = [with_system(Prompt(0, one, True, {}, "`--prompt`"), system) for one in asked]
    ids = list(map(encode, prompts))
    sampler = Sampler(InferenceModel.whole(opened).generator(), opened.tokenizer)
    # Keyed by their index, as the rows of a file are, so that a prompt that is repeated gets another answer.
    found = respond(sampler, agent, prompts, ids, sampling, keys=range(len(prompts)))
    for answer in (response.completion for response in itertools.chain.from_iterable(found)):
        yield answer.whole
        if not answer.stopped:
            notice(f"The answer was truncated at {len(answer.ids)} tokens, before the model ended its turn.")
