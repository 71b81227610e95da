"""A user's function, named as `file.py:name` or `package.module:name`."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import re
import symtable
import sys
import traceback
import types
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError, suggest
from detalign.config.user_modules import run_file

FUNCTION_NAME = re.compile(r"(.+\.py|(?!(experiment|trial):)[A-Za-z_][\w.]*):[A-Za-z_][\w.]*")
_CALLER = "__caller__"
"""Stands for a module in the names of functions that have none, such as a lambda."""
_registered: dict[str, Callable[..., Any]] = {}
_files_run: list[dict[Path, types.ModuleType]] = []


def register(function: Callable[..., Any], own_name: str, taken: Container[str] = ()) -> str:
    """A name that is not `taken`, by which this process alone can load it, until another is registered under it."""
    name = f"{_CALLER}:" + re.sub(r"[^\w.]|<locals>\.", "", own_name)
    name = unused_name(name, taken)
    _registered[name] = function
    return name


def unused_name(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def registered(name: str) -> Callable[..., Any] | None:
    return _registered.get(name)


def file_of(name: str) -> Path | None:
    """None for a function in a module."""
    where = name.rpartition(":")[0]
    return Path(where).expanduser() if where.endswith(".py") else None


def check_function(name: str) -> None:
    """What can be told without running the file. An absolute path may exist on the cluster alone."""
    if not (path := file_of(name)) or (path.is_absolute() and not path.exists()):
        return
    where, _, attribute = name.rpartition(":")
    if not path.is_file():
        raise InputError(f"there is no file {where}. A relative path starts at {Path.cwd()}.")
    try:
        source = importlib.util.decode_source(path.read_bytes())
        symbols = symtable.symtable(source, where, "exec").get_symbols()
    except (SyntaxError, ValueError, OSError) as error:
        raise InputError(f"{where} cannot be read as Python: {error}") from None
    defined = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
    may_define_more = re.search(r"import\s+\*|\bglobal|\bsetattr\b|\b__getattr__\b|\bexec\b", source)
    if attribute.partition(".")[0] not in defined and not may_define_more:
        raise InputError(f"{where} has no `{attribute}`. {suggest(attribute, defined)}")


@contextlib.contextmanager
def running_files_once() -> Iterator[None]:
    """Meanwhile the tools and the judges of one file share its globals, as they would in a script."""
    _files_run.append({})
    try:
        yield
    finally:
        _files_run.pop()


def load_function(name: str) -> Callable[..., Any]:
    if not callable(function := load_object(name)):
        raise InputError(f"Cannot load {name}: `{name.rpartition(':')[2]}` is not a function.")
    return function


def load_object(name: str) -> Any:
    """It can import modules beside its file, or in the working folder."""
    if name in _registered:
        return _registered[name]
    where, _, attribute = name.rpartition(":")
    if (path := file_of(name)) and not (path := path.absolute()).is_file():
        raise InputError(f"Cannot load {name}: there is no file {where}. A relative path starts at {Path.cwd()}.")
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = _run(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {name}: {describe_error(error)}") from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = [key for key in dir(module) if not key.startswith("_")]
        raise InputError(f"Cannot load {name}: {where} has no `{attribute}`. {suggest(attribute, known)}") from None


def _run(path: Path) -> types.ModuleType:
    modules = _files_run[-1] if _files_run else {}
    if (key := path.resolve()) not in modules:
        modules[key] = run_file(path)
    return modules[key]


def describe_error(error: BaseException) -> str:
    """With the line that raised it, unless that is detalign's own call."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    theirs = not frame.filename.startswith(str(Path(__file__).parents[1])) and "importlib" not in frame.filename
    return f"{type(error).__name__}: {error}" + f" ({frame.filename} line {frame.lineno})" * theirs
