"""The bytes that one device holds at the worst moment of a step. Each term is a tensor that training really makes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from detalign.config.generation import SCORING_TOKENS
from detalign.models.head import KEPT_CHUNKS, LOGITS_PER_CHUNK
from detalign.models.memory.setting import FrozenShape, MemorySettings
from detalign.models.memory.shape import FP32, Linear, Shape

_QUANTIZED_BYTES = {"nf4": 0.516, "int8": 1.0}  # NF4's scales are quantized too
_ZERO3_SPAN = 10**9
"""DeepSpeed's default both for the parameters that stay gathered, and for those that are updated at once."""


@dataclass(frozen=True)
class Memory:
    weights: int
    """With those of a teacher and a live reference, and those that are gathered or cast for a while."""
    gradients: int
    optimizer: int
    """With the fp32 master copy."""
    activations: int
    peak: int
    """Below the sum where activations are freed before the last gradients exist."""
    host: int
    """What a rank with a GPU keeps in the machine's own memory."""
    judging: int = 0
    """A batch of generated answers, or a reward model that judges them, when no step's activations exist."""


def estimate(shape: Shape, setting: MemorySettings) -> Memory:
    """In a pipeline, of the stage that needs the most."""

    def stages(whole: Shape) -> list[Shape]:
        return list(whole.stages(setting.pp)) if setting.pp > 1 else [whole]

    frozen = [(one, stages(one.shape or shape)) for one in setting.frozen if not (one.is_base and setting.lora)]
    found = (
        _memory(_Step(own, setting, stage), [_Frozen(one, parts[stage], setting, stage) for one, parts in frozen])
        for stage, own in enumerate(stages(shape))
    )
    return max(found, key=lambda one: one.peak)


def _memory(step: "_Step", frozen: list["_Frozen"]) -> Memory:
    setting = step.setting
    offloaded = setting.gpu and setting.offload_optimizer
    staying = [one for one in frozen if one.role.stays]
    away = sum(one.stored_weights for one in (step, *staying) if one.weights_away)
    weights = step.resident_weights + sum(one.resident_weights for one in staying) + step.passing_weights
    weights += setting.judge_weights * setting.judge_stays
    optimizer = step.optimizer * (not offloaded)
    kept, update = (0.0, 0.0) if offloaded else (step.kept_gradients, step.update_gradients)

    # Gradients outlive a backward pass only if they accumulate, or lie in a buffer of their own.
    lasting = kept if setting.accumulates or step.sharded_weights or setting.offload_optimizer else step.buckets
    moments = [
        lasting + step.passing_gradients + step.activations + sum(one.hidden_states for one in staying),
        kept + step.passing_gradients + step.layer_activations,
        kept + update,
        step.scoring_activations,
        lasting + step.encoding,
        (lasting if setting.deepspeed else step.buckets) + step.judging,
        *(lasting + one.working + max(one.passing_weights - step.passing_weights, 0) for one in staying),
    ]
    alone = [one.resident_weights + one.passing_weights + one.working for one in frozen if not one.role.stays]
    # A frozen copy of the starting model shares the policy's features.
    features = step.image_features + sum(one.image_features for one in staying if one.role.shape)
    return Memory(
        weights=round(weights),
        gradients=round(kept + max(update, step.passing_gradients)),
        optimizer=round(optimizer),
        activations=round(max(step.activations, step.scoring_activations, step.encoding)),
        peak=round(max([weights + optimizer + max(moments) + features * (not setting.gpu), *alone])),
        host=round(away + (step.optimizer + step.kept_gradients) * offloaded + features * setting.gpu),
        judging=round(step.judging),
    )


def _state_bytes(optimizer: str) -> float:
    """For each trained parameter."""
    if optimizer in ("sgd", "adafactor", "lomo", "adalomo"):
        return 0
    moments = 1 if any(name in optimizer for name in ("lion", "rmsprop", "adagrad", "_sgd")) else 2
    moments += "ademamix" in optimizer
    return moments * (1 if "8bit" in optimizer else 0.5 if "4bit" in optimizer else FP32)


class _Step:
    def __init__(self, shape: Shape, setting: MemorySettings, stage: int) -> None:
        self.shape, self.setting, self.stage = shape, setting, stage
        self.compute = 2 if setting.half else FP32
        # Where nothing else holds a master copy in fp32, the trained weights are that copy.
        self.stored = self.compute if setting.lora or setting.badam or setting.deepspeed else FP32
        self.trained_bytes = self.stored if setting.deepspeed or setting.badam else FP32
        self.sharded_weights = setting.sharding in ("zero3", "fsdp2")
        self.weights_away = setting.gpu and setting.offload_weights
        self.ranks = max(1, setting.slots // (setting.tp * setting.pp))
        self.full = not (setting.lora or setting.badam)
        self.trains_head = (
            self.full or setting.trains_embeddings or bool(setting.badam and setting.badam.include_lm_head)
        )
        self._working_bytes = shape.working_bytes(self.compute, setting.tp)
        self.casts = self.stored > self.compute and setting.sharding != "fsdp2"
        """Whether autocast makes a 16-bit copy of each weight, and of each linear layer's input."""

    @cached_property
    def adapted(self) -> list[Linear]:
        if not (lora := self.setting.lora):
            return []
        targets = lora.target_modules
        return self.shape.adapted(targets if isinstance(targets, str) else tuple(targets))

    @cached_property
    def parameters(self) -> float:
        """This rank's, before any sharding over the data ranks."""
        shape = self.shape
        return shape.embedding_parameters + (shape.parameters - shape.embedding_parameters) / self.setting.tp

    @cached_property
    def trained(self) -> float:
        shape, setting = self.shape, self.setting
        if lora := setting.lora:
            sizes = (lora.r * (inputs + outputs) + lora.use_dora * outputs for _, inputs, outputs in self.adapted)
            vision = shape.vision.trained(setting.train_vision, lora.r) if shape.vision else 0
            return (sum(sizes) + vision) / setting.tp + shape.embedding_parameters * setting.trains_embeddings
        if badam := setting.badam:
            ends = badam.include_embedding or badam.include_lm_head
            return max(shape.layer_parameters, shape.vocabulary * shape.hidden * ends)
        frozen = shape.vision.trained("all") - shape.vision.trained(setting.train_vision) if shape.vision else 0
        return self.parameters - frozen / setting.tp * (self.stage == 0)

    @cached_property
    def stored_weights(self) -> float:
        setting = self.setting
        base = self.parameters * self.stored
        if setting.quantization:
            quantized = sum(inputs * outputs for _, inputs, outputs in self.shape.linears)
            base -= quantized * (self.stored - _QUANTIZED_BYTES[setting.quantization])
        total = base + self.trained * self.trained_bytes * bool(setting.lora)
        return total / (self.ranks if self.sharded_weights else 1)

    @property
    def resident_weights(self) -> float:
        return self.stored_weights * (not self.weights_away)

    @cached_property
    def passing_weights(self) -> float:
        shape, setting = self.shape, self.setting
        if setting.sharding == "zero3":
            # What the backward pass will soon need again stays gathered: half the span each way.
            return min(self.parameters, _ZERO3_SPAN / 2 + shape.vocabulary * shape.hidden) * self.stored
        if setting.sharding == "fsdp2":  # the embeddings and the head throughout, one layer, and the next
            return (shape.embedding_parameters + 2 * shape.layer_parameters / setting.tp) * self.compute
        if setting.quantization:
            return max(inputs * outputs for _, inputs, outputs in shape.linears) * self.compute
        return self.parameters * self.compute * self.casts

    @cached_property
    def optimizer(self) -> float:
        setting = self.setting
        master = (
            setting.badam or setting.sharding in ("zero1", "zero2", "zero3") or (setting.deepspeed and setting.half)
        )
        split = self.ranks if setting.sharding not in ("none", "zero0") else 1
        total = self.trained * (_state_bytes(setting.optimizer) + FP32 * bool(master)) / split
        if self.casts and self.full:  # what autocast does not round is held rounded, beside its master copy
            shape = self.shape
            others = shape.parameters - shape.embedding_parameters - sum(x.inputs * x.outputs for x in shape.linears)
            total += (shape.vocabulary * shape.hidden + others / setting.tp) * FP32
        if "8bit" in setting.optimizer and self.full and not setting.deepspeed:  # embeddings keep 32-bit states
            total += self.shape.vocabulary * self.shape.hidden * _state_bytes(setting.optimizer) * (FP32 - 1)
        return total

    @property
    def buckets(self) -> float:
        """DDP reduces a second copy of the gradients."""
        return self.trained * FP32 * (self.setting.sharding == "none" and self.ranks > 1 and self.setting.pp == 1)

    @cached_property
    def kept_gradients(self) -> float:
        setting = self.setting
        if setting.offload_optimizer and setting.deepspeed:
            return self.trained * FP32 / self.ranks
        split = self.ranks if setting.sharding in ("zero2", "zero3", "fsdp2") else 1
        return self.trained * self.trained_bytes / split + self.buckets

    @cached_property
    def update_gradients(self) -> float:
        """The fp32 copy from which master weights are updated."""
        setting = self.setting
        if setting.badam:
            return self.trained * FP32
        if not setting.deepspeed or setting.offload_optimizer:
            return 0
        mine = self.trained / self.ranks
        return FP32 * min(mine, _ZERO3_SPAN) if setting.sharding == "zero3" else mine * FP32

    @cached_property
    def passing_gradients(self) -> float:
        """The whole gradient of the largest weight, until it is reduced or added to the others."""
        shape = self.shape
        largest = max(shape.vocabulary * shape.hidden * self.trains_head, shape.layer_parameters * self.full)
        return largest * FP32

    @cached_property
    def _bytes_a_token(self) -> float:
        """What one layer keeps for its backward pass."""
        shape, setting, compute = self.shape, self.setting, self.compute
        norms = shape.normed * (FP32 + self.stored * self.full)
        attention = 2 * (shape.queries + shape.keys)
        feed_forward = shape.inner * shape.inner_kept + 2 * shape.hidden * shape.experts_per_token
        # A linear layer keeps its input only to train. Neighbours share one, unless each makes its own cast.
        linears = shape.linears if self.full else self.adapted
        inputs = sum(linear.inputs for linear in linears) / shape.layers
        if not (self.casts or (setting.lora and (self.trained_bytes > compute or setting.lora.dropout))):
            inputs = min(inputs, 2 * shape.hidden + shape.queries + shape.inner)
        if setting.lora and setting.lora.use_dora:
            inputs += 2 * sum(linear.outputs for linear in linears) / shape.layers
        return norms + compute * (attention + feed_forward + inputs) / setting.tp

    @cached_property
    def layer_activations(self) -> float:
        return self.setting.tokens / self.setting.sp * (self._bytes_a_token + self._working_bytes)

    @cached_property
    def activations(self) -> float:
        shape, setting = self.shape, self.setting
        tokens = setting.tokens / setting.sp
        head = self._logits(tokens, kept=KEPT_CHUNKS * self.trains_head)
        # A stage begins a micro-batch for each stage after it, before the first backward pass comes back.
        waiting = tokens * min(setting.pp - self.stage, setting.micro_batches)
        neighbours = (self.stage > 0) + (self.stage < setting.pp - 1)
        others = neighbours * setting.micro_batches * tokens * shape.hidden * self.stored
        if shape.vision and setting.train_vision == "all":
            others += shape.vision.kept(setting.tokens, setting.images, self.compute, setting.checkpointing)
        if setting.checkpointing:
            stream = FP32 if self.casts else self.compute
            return others + waiting * shape.layers * shape.hidden * stream + max(head, self.layer_activations)
        return others + waiting * shape.layers * self._bytes_a_token + max(head, tokens * self._working_bytes)

    @cached_property
    def encoding(self) -> float:
        """While the vision encoder runs, for a step or for scoring."""
        setting = self.setting
        if not (vision := self.shape.vision):
            return 0
        if not (setting.train_vision or self.sharded_weights):  # then it reads one image at a time
            return vision.working(0, setting.images, self.compute)
        step = vision.working(setting.tokens, setting.images, self.compute, at_once=bool(setting.train_vision))
        if setting.train_vision == "all":
            step += vision.kept(setting.tokens, setting.images, self.compute, setting.checkpointing)
        return max(step, vision.working(setting.load.scoring, setting.images, self.compute))

    @property
    def image_features(self) -> float:
        """Those of a frozen encoder, which are kept on the host."""
        vision, setting = self.shape.vision, self.setting
        if not vision or setting.train_vision or self.sharded_weights:
            return 0
        return vision.cached(setting.images, self.shape.hidden, self.compute)

    @cached_property
    def scoring_activations(self) -> float:
        load, budget = self.setting.load, self.setting.max_tokens
        tokens = (max(budget, load.example) if budget else load.scoring) / self.setting.sp
        return max(tokens * self._working_bytes, self._logits(tokens, kept=0))

    @cached_property
    def judging(self) -> float:
        shape, setting, batch = self.shape, self.setting, self.setting.generating
        prompts = min(math.ceil(batch.prompts * setting.sp / self.ranks), batch.most_in_a_batch)
        rows, a_token = prompts * batch.answers, 2 * shape.layers * shape.keys * self.compute / setting.tp
        cache = rows * (batch.prompt_tokens + batch.new_tokens) * a_token
        drawing = rows * shape.vocabulary * (self.compute + 4 * FP32)
        generating = cache + max(prompts * batch.prompt_tokens * self._working_bytes, drawing)
        if not (judge := setting.judge):
            return generating
        working = SCORING_TOKENS * judge.working_bytes(2 if setting.gpu else FP32)
        return max(generating, setting.judge_weights * (not setting.judge_stays) + working)

    def _logits(self, tokens: float, kept: int) -> float:
        """A chunk and its log-softmax, and the chunks that wait for the backward pass."""
        logits = tokens * self.setting.load.answer_share * self.shape.vocabulary * (self.stage == self.setting.pp - 1)
        chunk = min(logits, LOGITS_PER_CHUNK["cuda" if self.setting.gpu else "cpu"])
        return chunk * (2 * FP32 + self.compute) + min(logits, kept * chunk) * self.compute


class _Frozen(_Step):
    """A reference is held as the policy's base is. A teacher is in the type of the computation, or quantized."""

    def __init__(self, role: FrozenShape, shape: Shape, setting: MemorySettings, stage: int) -> None:
        if role.teaches:
            setting = replace(setting, quantization=role.quantization)
        if role.teaches and role.quantization:
            setting = replace(setting, sharding="none", tp=1, offload_weights=False)
        super().__init__(shape, setting, stage)
        self.role, self.trained = role, 0
        if role.teaches:
            self.stored, self.casts = self.compute, False

    @property
    def resident_weights(self) -> float:
        keeps_whole_head = self.role.teaches and (self.sharded_weights or self.setting.tp > 1)
        return super().resident_weights + self.shape.vocabulary * self.shape.hidden * self.compute * keeps_whole_head

    @property
    def hidden_states(self) -> float:
        """A teacher's, which wait for the policy's head. In a pipeline those of a whole step do."""
        setting = self.setting
        waiting = setting.micro_batches * (self.stage == setting.pp - 1) if setting.pp > 1 else 1
        targets = waiting * setting.tokens * setting.load.answer_share / setting.sp
        return targets * self.shape.hidden * self.compute * self.role.teaches

    @property
    def working(self) -> float:
        """During its own forward pass."""
        return max(self.setting.tokens / self.setting.sp * self._working_bytes, self.scoring_activations)
