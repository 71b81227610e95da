"""A server that answers for a saved model, as in `detalign generate --data --server`."""

import contextlib
import functools
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from detalign.common.errors import InputError
from detalign.config.generation import Sampling
from detalign.config.server import ServerSettings
from detalign.generation.completion import CompletionReader
from detalign.generation.generator import stop_tokens
from detalign.generation.server.client import ServedWeights, VllmClient
from detalign.generation.server.generator import ServerGenerator
from detalign.generation.server.senders import AdapterSender, Sender, WeightsSource
from detalign.methods.records import Ids
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import Opened
from detalign.models.positions import model_limit
from detalign.runtime import hub
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.sources import ModelSource, could_be_on_hub


@contextlib.contextmanager
def served_model(
    opened: Opened, settings: ServerSettings, sampling: Sampling, prompt: Ids, cache: Path
) -> Iterator[ServerGenerator]:
    """An adapter is sent to the server. Full weights are not: it must have been started with them."""
    # On the CPU, since the server may fill the GPU, and in 16 bits, as it may be. It scores a few tokens only.
    on_cpu = Placement(torch.device("cpu"), torch.bfloat16, torch.bfloat16)
    policy = functools.cache(replace(InferenceModel.whole(opened, use_cpu=True), placement=on_cpu).generator)
    reader = CompletionReader(opened.tokenizer, stop_tokens(policy().transformer.generation_config, opened.tokenizer))
    client, source = VllmClient(settings), opened.source
    sender: Sender = _SameModel(client, source)
    if source.adapter:
        write = functools.partial(_copy_adapter, source.adapter)
        key = ranks.on_rank_zero(lambda: uuid.uuid4().hex[:16])
        sender = _AdapterOnSameModel(client, WeightsSource(key, settings.weights_root(cache), write, lambda: 0), source)
    generator = ServerGenerator(settings, sender, reader, model_limit(opened.config), policy, opened.name)
    generator.open(prompt, len(prompt), sampling, logps=False)
    policy.cache_clear()  # it is loaded again only if the server restarts
    with contextlib.closing(generator):
        yield generator


def _copy_adapter(adapter: Path, folder: Path) -> None:
    ranks.on_rank_zero(lambda: [shutil.copy(file, folder) for file in adapter.glob("adapter_*")])


class _SameModel(Sender):
    def __init__(self, client: VllmClient, source: ModelSource) -> None:
        super().__init__(client)
        self._source = source

    def send(self) -> ServedWeights:
        _require_same_files(self.client, self._source)
        return super().send()


class _AdapterOnSameModel(AdapterSender):
    def __init__(self, client: VllmClient, weights: WeightsSource, model: ModelSource) -> None:
        super().__init__(client, weights)
        self._base = replace(model, adapter=None, name=f"the base of {model.name}")

    def send(self) -> ServedWeights:
        _require_same_files(self.client, self._base)
        return super().send()


def _require_same_files(client: VllmClient, ours: ModelSource) -> None:
    """A briefly trained model is within rounding of the one that it began as, so log-probs cannot tell them apart."""
    root = client.model().root
    if (Path(root) / "config.json").is_file():  # vLLM names a Hub model's folder too, if it is offline
        folder = hub.download(ours.weights, "config.json", ours.revision).parent if ours.revision else ours.weights
        differs = len({replace(ours, weights=str(one), revision=None).fingerprint() for one in (root, folder)}) > 1
    else:  # a folder that only the server sees tells nothing
        differs = could_be_on_hub(root) and root != ours.weights
    if differs:
        raise InputError(
            f"{client.title} has another model than {ours.name}: it was started with {root}. Name that model, or run "
            f"`vllm serve {ours.weights}`."
        )
