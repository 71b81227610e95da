"""Loads a trial's policy, and places frozen models beside it."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import load_peft_weights
from torch import nn
from transformers import GenerationConfig
from transformers.trainer_utils import align_special_tokens

from detalign.common.library_logs import without_log
from detalign.data.tokenize.tokenizer import stop_token_ids
from detalign.methods import Method
from detalign.models.adapters.lora import add_adapter, apply_adapter, merge_adapter
from detalign.models.adapters.saved_adapter import is_for_text_only_class, require_lora
from detalign.models.classes import is_multimodal, non_text_towers, untrainable_modules
from detalign.models.forward import transformer_of
from detalign.models.loading.inference import InferenceModel, freeze
from detalign.models.loading.load import load_base, make_runnable, switch_off_dropout
from detalign.models.loading.opening import Opened
from detalign.models.vision.encoder import encoder_of
from detalign.models.vision.parts import freeze_but_for, trained_vision_modules
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.dtypes import MASTER_WEIGHTS


@dataclass(frozen=True)
class ModelFactory:
    """Its methods are collective: all ranks must make each call."""

    hp: Method
    start: Opened
    placement: Placement
    max_length: int
    learns_tokens: bool = False
    """Whether the data has tokens that the model never learnt, so that an adapter must train the embeddings too."""
    seed: int = 0
    random_weights: bool = False
    """For measuring speed from a config alone."""

    def policy(self, resumed: Path | None = None) -> Any:
        """With the weights of the checkpoint `resumed`, except full ones under DeepSpeed, whose engine loads them."""
        return make_runnable(self._policy(resumed, self._began_text_only(resumed)), self.placement)

    def frozen_start(self, resumed: Path | None) -> nn.Module:
        """The starting model, with the same weights by name as the policy of the checkpoint `resumed`."""
        return self._frozen(self._policy(None, self._began_text_only(resumed)))

    def policy_and_frozen_copy(self) -> tuple[Any, nn.Module]:
        """The starting model twice, read once unless its weights are sharded or quantized."""
        split = self.placement.split
        policy = self._policy(None)
        reads_again = split.sharding == "zero3" or split.uses_dtensors or self.hp.quantization
        second = self._policy(None) if reads_again else copy.deepcopy(policy)
        policy, second = make_runnable(policy, self.placement), self._frozen(second)
        ours, theirs = (encoder_of(transformer_of(model)) for model in (policy, second))
        if ours and theirs:  # it is used only while the encoders are frozen, and so equal
            theirs.cache = ours.cache
        return policy, second

    def frozen(self, opened: Opened) -> InferenceModel:
        """Sharded, quantized and packed as the policy is. To change any of that, use `dataclasses.replace`."""
        hp, adapter = self.hp, opened.source.adapter
        if adapter:
            require_lora(adapter)
        # Full training merges the adapter that it starts from, and rounding that sum has changed the policy.
        merges = bool(adapter and opened is self.start and not hp.lora and self.placement.stochastic_dtype)
        layout = self.max_length, hp.packing, hp.attention_kernel
        return InferenceModel(
            opened, self.placement, hp.quantization, *layout, merges_adapter=merges, keeps_dropout=hp.keeps_dropout
        )

    def _frozen(self, model: nn.Module) -> nn.Module:
        return freeze(make_runnable(model, self.placement), self.placement)

    def _began_text_only(self, resumed: Path | None) -> bool:
        """The first release trained some multimodal models without their towers, and such a trial ends as it began."""
        if not resumed or not is_multimodal(self.start.config):
            return False
        if self.hp.lora:
            return is_for_text_only_class(load_peft_weights(str(resumed), device="cpu"))
        return not is_multimodal(self.start.with_weights_in(resumed).config)

    def _policy(self, resumed: Path | None, text_only: bool = False) -> Any:
        model = self._weights(resumed, text_only)
        inner, tokenizer = transformer_of(model), self.start.tokenizer
        waits = self.placement.name == "ddp" and not self.hp.training_args.get("ddp_find_unused_parameters")
        waits |= self.placement.split.pp > 1
        unused = untrainable_modules(inner) if waits else non_text_towers(inner)  # DDP waits for every gradient
        freeze_but_for(inner, unused, trained_vision_modules(inner, self.hp.train_vision))
        inner.train_vision = self.hp.train_vision
        if generation := getattr(inner, "generation_config", None):
            known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
            stops = [token for token in dict.fromkeys([*stop_token_ids(tokenizer), *known]) if token is not None]
            generation.eos_token_id = stops if len(stops) > 1 else stops[0]
            generation.pad_token_id = tokenizer.pad_token_id
        with without_log("transformers.trainer_utils", "new PAD/BOS/EOS tokens"):
            align_special_tokens(inner, tokenizer)
        return model

    def _weights(self, resumed: Path | None, text_only: bool) -> Any:
        hp, start, source = self.hp, self.start, self.start.source
        if resumed and self.placement.autocast and (resumed / MASTER_WEIGHTS).is_dir():
            resumed /= MASTER_WEIGHTS
        if resumed and hp.lora:
            source = replace(source, adapter=resumed)
            return apply_adapter(self._base(replace(start, source=source), text_only=text_only), source)
        if resumed and not self.placement.deepspeed:
            return self._base(self._saved_in(resumed))
        # DeepSpeed's checkpoint lacks frozen towers. Code of a model's own is found only through its own folder.
        if resumed and not is_multimodal(start.config) and not start.trust_remote_code:
            model = self._base(self._saved_in(resumed), read=False)
            if (resumed / "generation_config.json").exists():
                model.generation_config = GenerationConfig.from_pretrained(resumed)
            return model
        model = self._base(start, text_only=text_only)
        if hp.lora:
            return add_adapter(model, hp.lora, source, self.learns_tokens, self.seed, hp.train_vision)
        return merge_adapter(model, source) if source.adapter else model

    def _saved_in(self, resumed: Path) -> Opened:
        """An embedding never trains the row of the pad token that it was built with. A trial may have set another."""
        opened = self.start.with_weights_in(resumed)
        opened.config.get_text_config().pad_token_id = getattr(
            self.start.config.get_text_config(), "pad_token_id", None
        )
        return opened

    def _base(self, opened: Opened, read: bool = True, text_only: bool = False) -> Any:
        read &= not self.random_weights
        model = load_base(opened, self.placement, self.hp.quantization, read=read, training=True, text_only=text_only)
        if not self.hp.keeps_dropout:
            switch_off_dropout(model)
        model.config.use_cache = False
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        return model
