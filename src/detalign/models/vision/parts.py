"""Which modules of a model turn pixels into features, and which of them a trial trains."""

from typing import Any, Literal

from transformers import PreTrainedModel

from detalign.models.classes import non_text_towers

TrainVision = Literal[False, "projector", "all"]


def vision_modules(model: Any) -> list[str]:
    """The names of the encoder and of its projector."""
    return [name for name in non_text_towers(model) if "audio" not in name]


def trained_vision_modules(model: Any, train_vision: TrainVision) -> list[str]:
    if train_vision != "projector":
        return vision_modules(model) if train_vision else []
    names = []
    for name in vision_modules(model):
        if isinstance(module := model.get_submodule(name), PreTrainedModel):  # Qwen's encoder holds its projectors
            names += [f"{name}.{child}" for child, _ in module.named_children() if "merger" in child]
        else:
            names.append(name)
    return names


def freeze_but_for(model: Any, names: list[str], trained: list[str]) -> None:
    kept = {weight for name in trained for weight in model.get_submodule(name).parameters()}
    for name in names:
        for weight in model.get_submodule(name).parameters():
            if weight not in kept:
                weight.requires_grad_(False)
