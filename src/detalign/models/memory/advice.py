"""The ways to make a trial fit, from the one that gives up least."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from detalign.config.sections import BAdam, Lora
from detalign.models.memory.estimate import Memory, estimate
from detalign.models.memory.setting import MemorySettings
from detalign.models.memory.shape import Shape

USABLE = 0.9
"""The share of a device that tensors may fill. CUDA's context, NCCL and fragmentation take the rest."""

_MOST_SLOTS = 512
_SMALLEST_BUDGET = 512


@dataclass(frozen=True)
class Alternative:
    name: str
    changes: dict[str, Any]
    """Dotted keys of the experiment file, as `--config` takes them."""
    setting: MemorySettings

    def also(self, name: str, changes: dict[str, Any], **fields: Any) -> "Alternative":
        keys = {key if key.startswith("resources") else f"hyperparameters.{key}": x for key, x in changes.items()}
        return Alternative(
            " + ".join(filter(None, (self.name, name))), self.changes | keys, replace(self.setting, **fields)
        )


def fits(memory: Memory, device_bytes: float) -> bool:
    return memory.peak <= USABLE * device_bytes


def ways_that_fit(shape: Shape, setting: MemorySettings, device_bytes: float) -> list[tuple[Alternative, Memory]]:
    """For each kind of change, its mildest form that fits. The first is the cheapest."""
    found: list[tuple[Alternative, Memory]] = []
    for kind in _kinds(Alternative("", {}, setting), shape.layers):
        tried = ((way, estimate(shape, way.setting)) for base in kind for way in _with_smaller_batches(base))
        found += itertools.islice(((way, memory) for way, memory in tried if fits(memory, device_bytes)), 1)
    return found


def _kinds(start: Alternative, layers: int) -> Iterator[list[Alternative]]:
    """In the order of what is lost: nothing, the optimizer's precision, full training, speed, and more devices."""
    setting = start.setting
    yield _sharded(start)
    full = not (setting.lora or setting.badam)
    if full and "8bit" not in setting.optimizer and setting.sharding != "fsdp2" and setting.tp == 1:
        optim = "adamw_bnb_8bit"
        yield _sharded(start.also("8-bit Adam", {"training_args.optim": optim}, optimizer=optim))
    lora = start
    if not setting.lora:
        lora = start.also("LoRA", {"lora": {}} | ({"badam": False} if setting.badam else {}), lora=Lora(), badam=None)
        yield _sharded(lora)
    if full and setting.slots == 1 and not setting.deepspeed:
        yield [start.also("BAdam", {"badam": {}}, badam=BAdam())]
    qlora = []
    if setting.quantization != "nf4" and setting.tp == 1:
        whole = _zero(lora, 2) if setting.sharding in ("zero3", "fsdp2") else lora
        yield (qlora := [whole.also("nf4", {"quantization": "nf4"}, quantization="nf4")])
    if any(one.teaches and not one.quantization for one in setting.frozen):
        frozen = tuple(replace(one, quantization="nf4") if one.teaches else one for one in setting.frozen)
        changes = {"teacher_quantization": "nf4"}
        yield [way.also("the teacher in nf4", changes, frozen=frozen) for way in (start, lora, *qlora)]
    if setting.pp > 1:
        yield [_in_stages(start, count) for count in range(setting.pp + 1, layers + 1)]
    if setting.badam or setting.quantization or setting.tp * setting.pp > 1:
        return
    yield [_zero(start, 2, offload=True), _zero(start, 3, offload=True)]
    more = (setting.slots * 2**doublings for doublings in range(1, 10))
    yield [
        _zero(start, 3).also(f"{slots} devices", {"resources.slots_per_trial": slots}, slots=slots)
        for slots in more
        if slots <= _MOST_SLOTS
    ]


def _sharded(way: Alternative) -> list[Alternative]:
    """As it is, and then under each higher ZeRO stage that it can have."""
    setting = way.setting
    if (
        setting.slots == 1
        or setting.tp * setting.pp > 1
        or setting.sharding in ("zero3", "fsdp2")
        or setting.offload_optimizer
    ):
        return [way]
    stages = [2] * (setting.sharding != "zero2") + [3] * (not setting.quantization)
    return [way, *(_zero(way, stage) for stage in stages)]


def _in_stages(way: Alternative, count: int) -> Alternative:
    """With as many pipelines as before, and so the same examples in a step."""
    slots = way.setting.slots // way.setting.pp * count
    changes = {"training_args.parallelism_config.pp_size": count, "resources.slots_per_trial": slots}
    return way.also(f"{count} pipeline stages on {slots} devices", changes, pp=count, slots=slots)


def _zero(way: Alternative, stage: int, offload: bool = False) -> Alternative:
    changes: dict[str, Any] = {"training_args.deepspeed": f"deepspeed_configs/zero{stage}{'_offload' * offload}.json"}
    if way.setting.sharding == "fsdp2":
        changes["training_args.fsdp"] = False
    name = f"ZeRO-{stage}{' offload' * offload}"
    return way.also(
        name, changes, sharding=f"zero{stage}", offload_optimizer=offload, offload_weights=offload and stage == 3
    )


def _with_smaller_batches(way: Alternative) -> Iterator[Alternative]:
    """None of these changes the update. A budget costs next to nothing, and checkpointing a second forward pass."""
    setting = way.setting
    forms = [way]
    if not setting.checkpointing:
        forms.append(way.also("", {"training_args.gradient_checkpointing": True}, checkpointing=True))
    for form in forms:
        yield form
        budget = setting.tokens
        while setting.regroups and budget > max(setting.load.example, _SMALLEST_BUDGET):
            budget = 2 ** ((budget - 1).bit_length() - 1)
            yield form.also("", {"max_tokens_per_batch": budget}, max_tokens=budget)
