"""Prompts about one image are not independent: what a model learns from one may answer the others."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

_ALWAYS_LINKED = 20


def most_linked(prompts: int) -> int:
    """An image that more of so many prompts show is a worked example or a logo, and says nothing about any one."""
    return min(max(prompts // 5, _ALWAYS_LINKED), (prompts + 1) // 2)


def linked_by_images(keys: Sequence[Key], images: Iterable[Iterable[Hashable]]) -> list[Key]:
    """The prompts' keys, with one for all prompts that share an image, directly or through others.

    An image that too many prompts show links nothing, and neither does a chain of images that reaches so many.
    """
    showing = defaultdict[Hashable, set[Key]](set)
    for key, own in zip(keys, images, strict=True):
        for image in own:
            showing[image].add(key)
    if not showing:
        return list(keys)
    most = most_linked(len(set(keys)))

    group_of: dict[Key, list[Key]] = {}
    for sharing in showing.values():
        if 1 < len(sharing) <= most:
            groups = {id(group): group for group in (group_of.setdefault(key, [key]) for key in sharing)}
            largest, *others = sorted(groups.values(), key=len, reverse=True)
            for other in others:
                largest += other
                group_of.update(dict.fromkeys(other, largest))

    names: dict[Key, Key] = {}
    for key, group in group_of.items():
        if key not in names and len(group) <= most:
            # Not the lowest key, since the lowest are held out, and large groups would have those.
            name = min(group, key=lambda one: hashlib.sha256(repr(one).encode()).digest())
            names.update(dict.fromkeys(group, name))
    return [names.get(key, key) for key in keys]
