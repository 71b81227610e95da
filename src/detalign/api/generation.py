"""A model's answers to a few prompts, or to every row of a file."""

import functools
import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from detalign.api.arguments import (
    Data,
    Environment,
    Judge,
    PathLike,
    Picture,
    Tools,
    as_source,
    at_least,
    checked,
    image_file,
    judge_settings,
    tool_settings,
)
from detalign.api.inputs import inputs_of
from detalign.api.rows import Row, written_rows
from detalign.common.errors import InputError
from detalign.config.cache_folder import cache_folder
from detalign.config.generation import Sampling
from detalign.config.limits import prompt_too_long
from detalign.config.server import ServerSettings
from detalign.config.tools import ToolSettings
from detalign.runtime.storage.output import check_file
from detalign.runtime.storage.resumable import is_resumable


@overload
def generate(
    model: PathLike,
    prompt: str | Sequence[str],
    *,
    images: Picture | Sequence[Picture] = ...,
    system: str | None = ...,
    answers: int = ...,
    max_new_tokens: int = ...,
    temperature: float | None = ...,
    top_p: float = ...,
    seed: int | None = ...,
    max_tokens_per_batch: int | None = ...,
    trust_remote_code: bool = ...,
    tools: Tools | None = ...,
    environment: Environment | None = ...,
    max_turns: int | None = ...,
    tool_timeout: float | None = ...,
    tool_concurrency: int | None = ...,
) -> list[str]: ...


@overload
def generate(
    model: PathLike,
    *,
    data: Data,
    output: PathLike | None = ...,
    judge: Judge | None = ...,
    columns: Mapping[str, str] | None = ...,
    image_root: PathLike | None = ...,
    fetch_images: bool = ...,
    devices: int | None = ...,
    server: str | None = ...,
    overwrite: bool = ...,
    system: str | None = ...,
    answers: int = ...,
    max_new_tokens: int = ...,
    temperature: float | None = ...,
    top_p: float = ...,
    seed: int | None = ...,
    max_tokens_per_batch: int | None = ...,
    trust_remote_code: bool = ...,
    tools: Tools | None = ...,
    environment: Environment | None = ...,
    max_turns: int | None = ...,
    tool_timeout: float | None = ...,
    tool_concurrency: int | None = ...,
) -> Sequence[Row]: ...


def generate(
    model: PathLike,
    prompt: str | Sequence[str] | None = None,
    *,
    images: Picture | Sequence[Picture] = (),
    data: Data | None = None,
    output: PathLike | None = None,
    judge: Judge | None = None,
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    fetch_images: bool = False,
    devices: int | None = None,
    server: str | None = None,
    overwrite: bool = False,
    system: str | None = None,
    answers: int = 1,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    max_tokens_per_batch: int | None = None,
    trust_remote_code: bool = False,
    tools: Tools | None = None,
    environment: Environment | None = None,
    max_turns: int | None = None,
    tool_timeout: float | None = None,
    tool_concurrency: int | None = None,
) -> Sequence[Any]:
    """As `detalign generate`. For `prompt`, the answers' texts in order. For `data`, a row for each of its rows.

    One answer to `prompt` is greedy by default, and all else is sampled at temperature 1. Each of the
    prompts is shown all `images`.
    """
    if (prompt is None) == (data is None):
        raise InputError("Give either `--prompt`, the text to answer, or `--data`, a file of prompts.")
    if temperature is None:
        temperature = float(data is not None or answers != 1)
    if seed is None:  # a file's answers must repeat, to be resumed
        seed = random.getrandbits(63) if data is None else 0
    lengths = {"max_new_tokens": max_new_tokens, "max_tokens_per_batch": max_tokens_per_batch}
    sampling = checked(
        Sampling, lengths | {"temperature": temperature, "top_p": top_p, "answers": answers, "seed": seed}
    )

    of_tools: dict[str, Any] = {"tools": tools, "environment": environment, "max_turns": max_turns}
    of_tools |= {"tool_timeout": tool_timeout, "tool_concurrency": tool_concurrency}
    own_tools, name = tool_settings(of_tools), os.fspath(model)
    pictures = list(images) if isinstance(images, list | tuple) else [] if images is None else [images]
    if data is None:
        unused = {"output": output, "judge": judge, "column": columns, "devices": devices, "overwrite": overwrite}
        unused |= {"server": server, "image-root": image_root}
        if given := [key for key, value in unused.items() if value]:
            raise InputError(f"`--{given[0]}` has no effect with `--prompt`. Put the prompts into a file for `--data`.")
        prompts = [prompt] if isinstance(prompt, str) else list(prompt or ())
        shown = _found(pictures, fetch_images)
        return _answer_prompts(name, prompts, shown, system, sampling, own_tools, trust_remote_code)

    if pictures:
        raise InputError("`--image` is for `--prompt`. A row of `--data` names its own, in a column `images`.")
    at_least(1, devices=devices)
    served = None if server is None else checked(ServerSettings, server, "server")
    if served and (devices or max_tokens_per_batch):
        flag = "--devices" if devices else "--max-tokens-per-batch"
        raise InputError(f"`{flag}` has no effect with `--server`, which does the sampling. Leave it out.")
    judge_settings(judge)  # a mistake shows before the slow imports
    if output is not None and Path(output).suffix.lower() != ".jsonl":
        raise InputError(f"`--output` is {output}, and it gets JSON lines. Name a file such as answers.jsonl.")
    with as_source(data, columns, image_root, fetch_images) as source:

        def write(path: Path) -> None:
            check_file(path, inputs_of(source, name, judge_settings(judge), own_tools), "`--output`", is_resumable)

            from detalign.api.local.devices import allocation_of_devices
            from detalign.api.local.launch import Job
            from detalign.generation.answer_file.writing import AnswerFile

            allocation = None if served else allocation_of_devices(devices)
            judged = judge_settings(judge, in_this_process=not allocation)
            offered = tool_settings(of_tools, in_this_process=not allocation)
            work = AnswerFile(
                name,
                source,
                path,
                sampling,
                judged,
                offered,
                system,
                overwrite,
                trust_remote_code,
                cache_folder(),
                served,
            )
            if allocation:
                Job(functools.partial(_on_each_rank, work), allocation).wait()
            else:
                work.write()

        return written_rows(output, write)


def _on_each_rank(work: Any, ask: object) -> None:
    work.write()


def _found(pictures: list[Picture], may_fetch: bool) -> list[Any]:
    from detalign.data.images.finding import ImageFinder
    from detalign.data.images.image import BadImage

    # These paths are the user's own, and may lead anywhere.
    finder = ImageFinder(str(Path.cwd()), Path.cwd().anchor, may_fetch)
    try:
        return [finder(image_file(one) or os.path.expanduser(one)) for one in pictures]  # noqa: PTH111 (it may be a URL)
    except (BadImage, TypeError) as error:
        raise InputError(f"`--image`: {str(error).partition(' Relative paths')[0]}") from None


def _answer_prompts(
    name: str,
    prompts: list[str],
    images: list[Any],
    system: str | None,
    sampling: Sampling,
    tools: ToolSettings,
    trust_remote_code: bool,
) -> list[str]:
    from detalign.runtime import sources

    if not all(isinstance(text, str) for text in prompts):
        raise InputError("A prompt must be text. Give a conversation as `data=[{'messages': [...]}]`.")
    if not (prompts and all(text.strip() for text in prompts)):
        raise InputError("`--prompt` is empty. Give the text to answer.")
    if complaint := prompt_too_long(max(map(len, prompts)) + len(system or "")):
        raise InputError(f"The {complaint}")
    source = sources.resolve(name, cache_folder())

    from detalign.generation.generate import answers
    from detalign.models.loading.opening import open_model

    return list(answers(open_model(source, trust_remote_code), prompts, images, system, sampling, tools))
