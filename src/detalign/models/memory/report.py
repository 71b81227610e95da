"""The estimate as `detalign data` and a starting trial show it."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from detalign.config.settings import Settings
from detalign.methods import Method
from detalign.methods.records import Examples, ExampleStream
from detalign.models.memory.advice import USABLE, Alternative, fits, ways_that_fit
from detalign.models.memory.estimate import Memory, estimate
from detalign.models.memory.setting import FrozenShape, MemorySettings, setting_of
from detalign.models.memory.shape import Shape, shape_of
from detalign.models.vision.sizes import ImageLoad

GIB = 2**30


@dataclass(frozen=True)
class Fit:
    parameters: int
    setting: MemorySettings
    memory: Memory
    device_bytes: int | None
    ways: list[tuple[Alternative, Memory]]
    """The cheapest first. Empty unless a device size is known and too small."""
    process_bytes: int = 0
    """On the CPU, what Python and the libraries take before a model is loaded. It is part of a rank's peak there."""

    @property
    def fits(self) -> bool | None:
        return None if self.device_bytes is None else fits(self.memory, self.device_bytes)

    def as_json(self) -> dict[str, Any]:
        ways = [
            {"name": way.name, "changes": way.changes, "bytes": dataclasses.asdict(used)} for way, used in self.ways
        ]
        return {
            "parameters": self.parameters,
            "device": "cuda" if self.setting.gpu else "cpu",
            "tokens": self.setting.tokens,
            "bytes": dataclasses.asdict(self.memory),
            "process_bytes": self.process_bytes,
            "device_bytes": self.device_bytes,
            "fits": self.fits,
            "ways": ways,
        }

    def summary(self, details: bool = True) -> str:
        memory, setting = self.memory, self.setting
        where = f"{'GPU' if setting.gpu else 'CPU rank'} ({16 if setting.half else 32}-bit compute)"
        libraries = f", of which Python and its libraries take {_gib(self.process_bytes)}" * bool(self.process_bytes)
        lines = [
            f"Estimated peak memory: {_gib(memory.peak + self.process_bytes)} GiB a {where}{libraries}{_host(memory)}."
        ]
        if details or self.fits is False:
            parts = ("weights", "gradients", "optimizer", "activations", *(["judging"] if memory.judging else []))
            lines.append(
                f"  At most: {', '.join(f'{part} {_gib(getattr(memory, part))}' for part in parts)}, "
                f"for {self.parameters:,} parameters and micro-batches of up to {setting.tokens:,} tokens."
            )
            lines += self._verdict(self.device_bytes) if self.device_bytes else []
        return "\n".join(lines)

    def _verdict(self, device_bytes: int) -> list[str]:
        device = f"a device of {device_bytes / GIB:.3g} GiB, with {1 - USABLE:.0%} to spare"
        if self.fits:
            return [f"It fits {device}."]
        if not self.ways:
            return [f"It does not fit {device}, in any way. Set a lower `max_length`, or take a smaller model."]
        lines = [f"It does not fit {device}."]
        for number, (way, memory) in enumerate(self.ways):
            lead = "Also fits" if number else "The cheapest setting that fits"
            changes = (f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in way.changes.items())
            lines.append(f"{lead}: {way.name or 'the same training'}, {_gib(memory.peak)} GiB{_host(memory)}")
            lines.append("  " + " ".join(f"--config {shlex.quote(change)}" for change in changes))
        return lines


def _gib(size: float) -> str:
    return f"{size / GIB:.{1 if size >= GIB else 2}f}"


def _host(memory: Memory) -> str:
    return f", and {_gib(memory.host)} GiB of the machine's memory for each" if memory.host else ""


def _image_load(train: Examples | ExampleStream) -> ImageLoad:
    """From the longest example and an even sample. A stream is not read, and counts as text."""
    if isinstance(train, ExampleStream):
        return ImageLoad()
    indices = [int(train.lengths[:, 0].argmax()), *range(0, len(train), len(train) // 64 + 1)]
    return ImageLoad.of([train[index] for index in indices], len(train))


def estimate_fit(
    hp: Method,
    settings: Settings,
    config: Any,
    train: Examples | ExampleStream,
    max_length: int,
    device_memory: float | None = None,
    frozen: Sequence[FrozenShape] = (),
    trains_embeddings: bool = False,
    judge: Shape | None = None,
) -> Fit:
    """For GPUs of `device_memory` GiB, or else for this machine's device. `config` is the model's."""
    device_bytes = round(device_memory * GIB) if device_memory else None
    if settings.gpu and not device_bytes:
        device_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    lengths = None if isinstance(train, ExampleStream) else train.lengths
    setting = setting_of(hp, settings, max_length, lengths, frozen, trains_embeddings, judge)
    shape = shape_of(config, hp.is_reward_model, hp.model_kwargs.trust_remote_code)
    if shape.vision:
        setting = dataclasses.replace(setting, images=_image_load(train))
    memory = estimate(shape, setting)
    ways = ways_that_fit(shape, setting, device_bytes) if device_bytes and not fits(memory, device_bytes) else []
    return Fit(
        shape.parameters, setting, memory, device_bytes, ways, 0 if settings.gpu else psutil.Process().memory_info().rss
    )
