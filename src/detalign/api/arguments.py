"""From the values that Python callers have at hand to the settings that the commands parse."""

import base64
import contextlib
import inspect
import io
import json
import os
import sys
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from detalign.common.errors import InputError
from detalign.config.base import Section, describe
from detalign.config.judge import JudgeSettings
from detalign.config.sections import Source
from detalign.config.tools import ToolSettings
from detalign.config.user_code import register

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[str | Mapping[str, Any]]
"""A file, folder or Hub id, or the rows themselves. A row that is a string is a prompt."""
_OneJudge = str | os.PathLike[str] | Mapping[str, Any] | Callable[..., Any]
Judge = _OneJudge | Sequence[_OneJudge]
Picture = Any
"""A path, a data URL, the bytes of a file, or one of Pillow's images."""
Tools = Sequence[str | Callable[..., Any]]
Environment = str | Callable[..., Any]

S = TypeVar("S", bound=Section)


def checked(kind: type[S], given: Any, name: str = "") -> S:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # A complaint about the values together has no place to name.
        raise InputError(describe(error, name).removeprefix(": ")) from None


def at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, int) and value >= least):
            raise InputError(f"`{name}` must be a whole number of {least} or more, not {value!r}.")


def function_name(function: Callable[..., Any], in_this_process: bool, taken: Container[str] = ()) -> str:
    """What an experiment file would call it."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", type(function).__name__)
    has_name = getattr(sys.modules.get(module), name, None) is function
    if in_this_process:
        return f"{module}:{name}" if has_name else register(function, name, taken)
    if not has_name or module == "__main__":
        raise InputError(
            f"The function {name} runs in other processes, which cannot import it from here. Define it at the top "
            "level of a file other than this script (in a notebook, with %%writefile), and name it as `file.py:name`."
        )
    return f"{module if '.' in module else inspect.getfile(sys.modules[module])}:{name}"


def as_plain(value: Any, in_this_process: bool = False) -> Any:
    """The tree that YAML would have given: paths and functions become their names."""
    named: list[str] = []  # two lambdas in one list of judges must not share a name

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        if callable(item):
            named.append(function_name(item, in_this_process, named))
            return named[-1]
        raise InputError(f"A {type(item).__name__} cannot be a setting. Give a number, text, a list, a dict or a path.")

    return json.loads(json.dumps(value, default=plain))


def judge_settings(judge: Judge | None, in_this_process: bool = True) -> JudgeSettings | None:
    return None if judge is None else checked(JudgeSettings, as_plain(judge, in_this_process), "judge")


def tool_settings(given: Mapping[str, Any], in_this_process: bool = True) -> ToolSettings:
    """`given` has the keys of ToolSettings, and None for those that keep their default."""
    values = {key: value for key, value in given.items() if value is not None}
    if isinstance(values.get("environment"), Mapping):
        raise InputError("Give several environments as `env.py:NAME`, where NAME is the dict that holds them.")
    return checked(ToolSettings, as_plain(values, in_this_process))


@contextlib.contextmanager
def as_source(
    data: Data, columns: Mapping[str, str] | None, image_root: PathLike | None, fetch_images: bool
) -> Iterator[Source]:
    """Rows in memory are read from a temporary file, so that they mean what they would in a file."""
    if isinstance(data, Mapping) or hasattr(data, "iterrows"):  # iterating over these gives their columns' names
        raise InputError("`data` must be a path, or a list of rows. Of a DataFrame, give `.to_dict('records')`.")
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(data, str | os.PathLike):
            path = os.fspath(data)
        else:
            path, image_root = str(Path(scratch, "rows.jsonl")), image_root or Path.cwd()
            with Path(path).open("w") as file:
                for row in data:
                    file.write(json.dumps({"prompt": row} if isinstance(row, str) else row, default=_in_a_row) + "\n")
        if not path:
            raise InputError("`--data` is empty. Name a file.")
        of_images = {"image_root": image_root and os.fspath(image_root), "fetch_images": fetch_images}
        yield checked(Source, {"path": path, "columns": dict(columns or {}), **of_images}, "data")


def image_file(image: Any) -> bytes | None:
    """The file of an image that a Python caller has at hand: its bytes, or Pillow's object."""
    if type(image).__module__.startswith("PIL."):
        kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
        image.save(file := io.BytesIO(), kind, exif=image.getexif())
        return file.getvalue()
    return image if isinstance(image, bytes) else None


def _in_a_row(value: Any) -> Any:
    if file := image_file(value):
        return f"data:image/*;base64,{base64.b64encode(file).decode()}"
    return value.tolist() if hasattr(value, "tolist") else dict(value) if isinstance(value, Mapping) else str(value)
