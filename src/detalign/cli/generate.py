"""`detalign generate`."""

import random
from typing import Annotated

import typer

from detalign.cli.model_options import Model, TrustRemoteCode
from detalign.errors import InputError
from detalign.terminal import visible


def generate(
    model: Model,
    prompt: Annotated[list[str], typer.Option(metavar="TEXT", help="The user's turn. Repeat it for several answers.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system turn.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")] = 0.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Samples from this much of the probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeat.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer a prompt through the model's own chat template."""
    from detalign import sources
    from detalign.config.hyperparameters import cache_folder

    if not all(text.strip() for text in prompt):
        raise InputError("`--prompt` is empty. Give the text to answer.")
    source = sources.resolve(model, cache_folder())

    from detalign.generation.sampler import Sampling
    from detalign.inference.generate import answers
    from detalign.inference.opening import open_model

    sampling = Sampling(max_new_tokens, temperature, top_p, seed=random.getrandbits(63) if seed is None else seed)
    for number, answer in enumerate(answers(open_model(source, trust_remote_code), model, prompt, system, sampling)):
        print("\n" * bool(number) + visible(answer), flush=True)
