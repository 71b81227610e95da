"""The answers to rows of data, each with the prompt that its judge reads."""

from collections.abc import Sequence

from detalign.config.generation import Sampling
from detalign.data.prompts import Prompt
from detalign.generation.generator import Generator, Progress, complete
from detalign.generation.judges.base import Response
from detalign.generation.tools.agent import Agent
from detalign.methods.records import Ids


def respond(
    generator: Generator,
    agent: Agent | None,
    prompts: Sequence[Prompt],
    ids: Sequence[Ids],
    sampling: Sampling,
    keys: Sequence[int],
    logps: bool = False,
    progress: Progress = lambda done: None,
) -> list[list[Response]]:
    """In one turn after `ids`, or with an agent's tools in as many as they take.

    Judge them before the agent answers again, since that resets their environments.
    """
    if agent:
        answered = agent.answer(generator, prompts, sampling, keys, logps, progress)
        return [[Response(*one) for one in own] for own in answered]
    found = complete(generator, ids, sampling, keys, logps, progress)
    return [[Response(prompt, one) for one in own] for prompt, own in zip(prompts, found, strict=True)]
