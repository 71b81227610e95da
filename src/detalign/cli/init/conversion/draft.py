"""An experiment being written from another trainer's file, and what its user must be told."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from detalign.common.errors import InputError
from detalign.config.migration import renamed


@dataclass
class Draft:
    file: Path
    folder: Path
    """Where the experiment will lie, and run from."""
    unread: dict[str, Any]
    """The file's settings. Each is taken out as it is read, so that what is left can be listed."""
    method: str = "sft"
    slots: int | None = None
    """None where the file does not say."""
    hp: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """To write beside the experiment."""

    to_do: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Their key, and why."""
    differences: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    """Our keys that were set to their default, which is not ours."""

    def take(self, key: str, kind: Any = Any, default: Any = None) -> Any:
        return typed(key, self.unread.pop(key), kind) if key in self.unread else default

    def set(self, ours: str, value: Any) -> None:
        *sections, key = ours.split(".")
        place = self.hp
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value

    def carry(self, theirs: str, default: Any = None, to: str | None = None) -> None:
        """Under our name for it, or else its own. `default` is theirs, and is given only where it differs from ours."""
        ours = to or renamed(self.method).get(theirs, theirs)
        if theirs in self.unread:
            self.set(ours, self.take(theirs))
        elif default is not None:
            self.set_default(ours, default)

    def carry_all(self, *theirs: str) -> None:
        for key in theirs:
            self.carry(key)

    def carry_path(self, theirs: str, to: str | None = None) -> bool:
        """Whether the file has it."""
        if name := self.take(theirs, str):
            self.set(to or renamed(self.method)[theirs], self.path(name))
        return bool(name)

    def set_default(self, ours: str, value: Any) -> None:
        self.set(ours, value)
        self.defaults.append(f"{ours.removeprefix('training_args.')}: {value}")

    def leave_out(self, key: str, reason: str) -> None:
        if key in self.unread:
            del self.unread[key]
            self.left_out[key] = reason

    def find(self, name: str) -> Path | None:
        """Their paths start at the working directory, which is as a rule a folder above the file."""
        places = (start / Path(name).expanduser() for start in (Path.cwd(), *self.file.absolute().parents))
        return next(filter(os.path.exists, places), None)

    def path(self, name: str) -> str:
        """As the experiment must name it. What is not on this machine, such as a Hub id, stays as it is."""
        if Path(name).expanduser().is_absolute():
            return name
        wildcard = re.search(r"[^/]*[*?]", name)
        fixed, rest = (name[: wildcard.start()], name[wildcard.start() :]) if wildcard else (name, "")
        if not (found := self.find(fixed)):
            return name
        found, folder = Path(os.path.normpath(found)), Path(os.path.normpath(self.folder.absolute()))
        if found.is_relative_to(folder):
            return str(found.relative_to(folder) / rest)
        self.differences.append(f"{found} is outside this folder. For a cluster, copy it in or mount it.")
        return str(found / rest)


def typed(key: str, value: Any, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"`{key}`: {error.errors()[0]['msg']}.") from None


def names(value: str | list[str] | None) -> list[str]:
    """A list, or names with commas between them."""
    return [name.strip() for name in (value.split(",") if isinstance(value, str) else value or []) if name.strip()]
