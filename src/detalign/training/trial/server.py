"""Builds the generator of a trial with `on_policy.server`. All ranks must make each call."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import hash_value
from detalign.config.generation import Sampling
from detalign.config.server import ServerSettings
from detalign.data.training_prompts import TrainingPrompts
from detalign.export.model_weights import with_published_names
from detalign.generation.completion import CompletionReader
from detalign.generation.generator import stop_tokens
from detalign.generation.server.client import VllmClient
from detalign.generation.server.generator import ServerGenerator, require_text
from detalign.generation.server.senders import AdapterSender, FullSender, Sender, WeightsSource
from detalign.methods.on_policy import SamplingMethod
from detalign.models.classes import is_multimodal
from detalign.models.low_bits import rounded_weights
from detalign.models.positions import model_limit
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.distributed.shards import gathered, reshard
from detalign.runtime.protocol import Runtime
from detalign.runtime.storage.checkpoint.weights import Named
from detalign.training.checkpoints.saving import WeightFiles
from detalign.training.checkpoints.writes import Writes, as_os_error
from detalign.training.state import TrainingState
from detalign.training.trial.setup import Setup


def check_server_before_resuming(setup: Setup, runtime: Runtime) -> None:
    """Trained full weights would overwrite whatever model the server has, and only the starting model can tell which.

    That is loaded before the policy, and only if the server still has weights of its own.
    """
    hp, inputs = setup.hp, setup.inputs
    if not (isinstance(hp, SamplingMethod) and hp.on_policy and (settings := hp.on_policy.server)) or hp.lora:
        return
    sender = _full_sender(setup, settings, _weights_source(setup, settings, runtime, lambda folder: None, lambda: 0))
    assert isinstance(inputs.train, TrainingPrompts)
    require_text([prompt := inputs.train[0].prompt])
    with setup.factory.frozen(setup.factory.start) as start:
        reader, name = CompletionReader(inputs.tokenizer, set()), inputs.source.name
        ServerGenerator(settings, sender, reader, None, start.scorer, name, runtime.is_preempted).check_model(prompt)


def open_server(
    setup: Setup,
    policy: Any,
    scorer: Scorer,
    state: TrainingState,
    runtime: Runtime,
    sampling: Sampling,
) -> ServerGenerator:
    """`policy` is the scorer's model without its wrapper. The server has been sent its weights, and is checked."""
    hp, inputs = setup.hp, setup.inputs
    assert isinstance(hp, SamplingMethod) and hp.on_policy and hp.on_policy.server
    settings = hp.on_policy.server
    assert isinstance(inputs.train, TrainingPrompts)
    prompts = inputs.train
    if is_multimodal(inputs.config):
        require_text(prompts[index].prompt for index in range(len(prompts)))
    write = functools.partial(write_for_server, policy, setup.placement)
    source = _weights_source(setup, settings, runtime, write, lambda: state.step)
    if isinstance(policy, PeftModel):
        _require_servable(policy.active_peft_config)
        sender: Sender = AdapterSender(VllmClient(settings), source)
    else:
        sender = _full_sender(setup, settings, source)
    model = scorer.transformer
    reader = CompletionReader(inputs.tokenizer, stop_tokens(model.generation_config, inputs.tokenizer))
    limit = inputs.max_length or model_limit(model.config)
    generator = ServerGenerator(
        settings, sender, reader, limit, lambda: scorer, inputs.source.name, runtime.is_preempted
    )
    # A later turn is asked for with the earlier ones in its prompt, and with room for the longest turn of its batch.
    longest = int(prompts.lengths[:, 0].max()) + sampling.max_new_tokens * bool(hp.on_policy.tool_code)
    generator.open(prompts[0].prompt, longest, sampling, hp.needs_sampling_logps)
    return generator


def clear_server(settings: ServerSettings, cache: Path, trial_key: str) -> None:
    """Removes the adapter and the weights' files of a trial that was killed, and that no later attempt will remove."""
    source = WeightsSource(_short(trial_key), settings.weights_root(cache), lambda folder: None, lambda: 0)
    with contextlib.closing(VllmClient(settings)) as client:
        AdapterSender(client, source).close()


def _weights_source(
    setup: Setup, settings: ServerSettings, runtime: Runtime, write: Callable[[Path], None], updates: Callable[[], int]
) -> WeightsSource:
    return WeightsSource(_short(runtime.info.key), settings.weights_root(setup.hp.cache), write, updates)


def _full_sender(setup: Setup, settings: ServerSettings, source: WeightsSource) -> FullSender:
    model = ranks.on_rank_zero(setup.inputs.source.fingerprint)
    return FullSender(VllmClient(settings), source, _short(settings.url), _short(model))


def _short(key: str) -> str:
    return hash_value(key)[:16]


def _require_servable(adapter: Any) -> None:
    whole = adapter.modules_to_save or adapter.trainable_token_indices
    if what := "DoRA" if adapter.use_dora else "an adapter that trains the embeddings too" if whole else None:
        raise InputError(f"vLLM cannot serve {what}. Train full weights, or remove `on_policy.server`.")


def write_for_server(policy: Any, placement: Placement, folder: Path) -> None:
    """The weights that the policy computes with, and so rounded as it rounds them."""
    dtype = placement.autocast
    rounded = dict.fromkeys(rounded_weights(policy, dtype), dtype) if dtype else {}
    heads = [] if isinstance(policy, PeftModel) else _tied_head(policy, placement)

    def write() -> None:
        with as_os_error(folder):
            WeightFiles(policy, placement, Writes(in_background=False)).write(folder, True, rounded, heads)

    def write_or_explain() -> None:
        try:
            write()
        except OSError as error:
            raise DetalignError(f"{error}. Make room, or set `on_policy.server.weights_dir`.") from None

    if placement.split.splits_weights:  # a rank that fails leaves the others in a collective, so none can save
        write()
    else:
        ranks.together(write_or_explain)


def _tied_head(policy: Any, placement: Placement) -> list[Named]:
    """vLLM's CPU back end holds a copy of a tied head, which it renews only if the files name it.

    Rank 0 writes it. The others only need to know that there is one more file.
    """
    reshard(policy)
    weights, tied = policy.state_dict(keep_vars=True), policy.all_tied_weights_keys.items()
    embeddings: Any = getattr(policy.get_input_embeddings(), "weight", None)  # a middle pipeline stage has none
    names = ranks.on_rank_zero(lambda: [copy for copy, source in tied if weights.get(source) is embeddings])
    head = torch.empty(0)
    if names and embeddings is not None:
        with gathered([embeddings]) as (whole,):
            head = whole.detach().to("cpu", placement.compute_dtype, copy=True) if ranks.is_rank_zero() else head
    return list(with_published_names(policy, [(name, head) for name in names]))
