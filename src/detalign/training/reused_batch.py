"""A batch of sampled examples that later steps train on again. A checkpoint between two of those steps holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from detalign.data.images.ids import images_in, with_images
from detalign.data.training_prompts import TrainingPrompts
from detalign.methods.records import Answer, Example, Ids
from detalign.models.scoring import ExampleScores
from detalign.runtime.distributed import ranks
from detalign.runtime.storage import formats
from detalign.training.rollouts import JudgedGroup
from detalign.training.state import TrainingState

_LAYOUT, _TOKENS = "sampled-batch.json", "sampled-batch.tokens"


@dataclass
class ReusedBatch:
    prompts: TrainingPrompts
    updates: int
    """On each batch."""
    state: TrainingState
    examples: list[Example] = field(default_factory=list)
    _indices: list[int] = field(default_factory=list)
    """Of each example's prompt."""

    def begin(self, groups: Sequence[JudgedGroup]) -> None:
        self.examples = [example for group in groups for example in group.examples]
        self._indices = [group.index for group in groups for _ in group.examples]

    def take_old_logps(self, logps: list[ExampleScores]) -> None:
        """Those of the first update, which saves the forward pass that would compute them beforehand."""
        self.examples = [
            replace(example, answers=tuple(map(_with_old_logps, example.answers, own)))
            for example, own in zip(self.examples, logps, strict=True)
        ]

    def save(self, folder: Path, is_result: bool) -> None:
        if not (self.state.step % self.updates and ranks.is_rank_zero()):
            return
        arrays: dict[str, np.ndarray] = {}
        layout = []
        keys: dict[int, str] = {}  # micro-batches are planned by which examples share a prompt's array
        for number, (index, example) in enumerate(zip(self._indices, self.examples, strict=True)):
            key = keys.setdefault(id(example.prompt), str(number))
            layout.append({"row": index, "prompt": key, "arrays": [list(answer.arrays) for answer in example.answers]})
            arrays[key] = example.prompt
            for at, answer in enumerate(example.answers):
                own = {"ids": answer.ids, "weights": answer.weights, **answer.arrays}
                arrays |= {f"{number}/{at}/{name}": values for name, values in own.items()}
        save_file({name: np.ascontiguousarray(values) for name, values in arrays.items()}, folder / _TOKENS)
        formats.ARTIFACT.write(folder / _LAYOUT, {"examples": layout})

    def load(self, folder: Path) -> None:
        if not self.state.step % self.updates:
            return
        arrays, layout = load_file(folder / _TOKENS), formats.ARTIFACT.read(folder / _LAYOUT)["examples"]

        self._indices, self.examples = [row["row"] for row in layout], []
        for row in {row["prompt"]: row for row in layout}.values():
            arrays[row["prompt"]] = _with_images_of(self.prompts[row["row"]], arrays[row["prompt"]])
        for number, row in enumerate(layout):
            asked, answers = self.prompts[row["row"]], []
            for at, names in enumerate(row["arrays"]):
                ids, weights, *values = (arrays[f"{number}/{at}/{name}"] for name in ("ids", "weights", *names))
                answers.append(Answer(_with_images_of(asked, ids), weights, dict(zip(names, values, strict=True))))
            self.examples.append(replace(asked, prompt=arrays[row["prompt"]], answers=tuple(answers)))


def _with_images_of(asked: Example, ids: Ids) -> Ids:
    return with_images(ids, (placed.image for placed in images_in(asked.prompt)))


def _with_old_logps(answer: Answer, logps: np.ndarray) -> Answer:
    values = np.zeros(len(answer.ids), np.float32)
    values[answer.weights != 0] = logps
    return answer.with_arrays(old_logps=values)
