"""The training of one attempt at a trial: builds the Trainer, and does what is due at its start and at each save."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detalign.config.hyperparameters import DpoHyperparameters
from detalign.distributed import ranks
from detalign.errors import DetalignError, InputError, suggest
from detalign.metrics import validation_metrics
from detalign.models.forward import compile_layers
from detalign.models.probe import choose_layout
from detalign.models.scorer import Scorer
from detalign.records import ExampleStream
from detalign.reference import agreement, live, provider
from detalign.reports.wandb_run import WandbRun
from detalign.runtime.protocol import Runtime
from detalign.storage.checkpoint.manifest import Manifest
from detalign.terminal import notice, progress_bar
from detalign.training import callbacks, checkpoints, samples
from detalign.training.artifacts import FOLDER, Artifacts
from detalign.training.handover import BackgroundHandover
from detalign.training.passes import Passes, objective_for, router_coefficient
from detalign.training.runtime_callback import RuntimeCallback
from detalign.training.schedule import Schedule, ScheduleCallback
from detalign.training.trainer import AlignmentTrainer, Tally
from detalign.trial.setup import Setup


class Attempt:
    def __init__(
        self,
        setup: Setup,
        runtime: Runtime,
        schedule: Schedule,
        trainer_arguments: Any,
        manifest: Manifest,
        stored: provider.Reference | None,
        resumed: Path | None,
        wandb: WandbRun | None,
    ) -> None:
        """`manifest` is what this attempt's checkpoints will say, with the step from which it starts."""
        self.setup, self.schedule, self.manifest, self.resumed, self.wandb = setup, schedule, manifest, resumed, wandb
        hp, start, args = setup.hp, setup.start, setup.args
        self.policy = start.policy(resumed)
        self.scorer = Scorer(self.policy, start.placement)
        self.reference = stored or provider.Reference("none")
        if isinstance(hp, DpoHyperparameters) and hp.reference == "live":
            self.reference = provider.live(start, setup.reference_source, self.policy, self.scorer, setup.max_length)
        self.artifacts = Artifacts(
            {"method": hp.method, "reference": self.reference.kind, "settings": setup.settings(), "warnings": []},
            setup.data_report,
        )
        self.prompts = samples.sample_prompts(setup.held_out, 0 if hp.method == "rm" else hp.samples)
        self._processor_files = start.processor_files() if setup.config.get_text_config() is not setup.config else []
        self.tally = checkpoints.read_tally(resumed) if resumed else Tally()

        passes = Passes(
            self.scorer,
            objective_for(hp),
            self.reference,
            router_coefficient(hp, setup.config),
            args["per_device_train_batch_size"],
            args["per_device_eval_batch_size"],
            hp.max_tokens_per_batch,
            setup.scoring_budget,
        )
        if passes.router_coefficient and start.placement.sequence_group:
            raise InputError("The router's loss needs whole rows. Remove `sp_size`, or set `router_aux_loss_coef: 0`.")
        steps = setup.steps_from(manifest.step, self.tally.stream_positions)
        self.trainer = AlignmentTrainer(
            hp,
            passes,
            schedule,
            steps,
            setup.held_out,
            self.tally,
            model=self.policy,
            args=trainer_arguments,
            processing_class=start.tokenizer,
        )
        self.runtime_callback = RuntimeCallback(runtime, self._store_checkpoint)
        self._handover = BackgroundHandover(runtime, keep=args.get("save_total_limit", 1))
        self.trainer.before_save = self._handover.wait  # the scratch folder needs room for one checkpoint only
        self._best = _best_by(setup, runtime)
        self.trainer.wants_full_weights = self._is_a_result

    def train(self, release_checkpoint: Callable[[], None]) -> None:
        hp, trainer = self.setup.hp, self.trainer
        with contextlib.ExitStack() as stack:
            trainer.add_callback(callbacks.AtStart(lambda: self._begin(stack, release_checkpoint)))
            trainer.add_callback(ScheduleCallback(self.schedule))
            trainer.add_callback(callbacks.Timing(trainer))
            if isinstance(hp, DpoHyperparameters) and hp.sync_ref_model:
                trainer.add_callback(
                    callbacks.SyncReference(self._moving_weights, hp.ref_model_mixup_alpha, hp.ref_model_sync_steps)
                )
            trainer.add_callback(callbacks.BestStep(self.tally, *self._best))
            trainer.add_callback(self._handover)
            trainer.add_callback(self.runtime_callback)
            if self.wandb:
                trainer.add_callback(callbacks.Forward(self.wandb.log))
            by_trainer = self.resumed and not self.scorer.placement.split.uses_dtensors
            trainer.args.eval_on_start &= not self.resumed
            try:
                with self._handover:
                    trainer.train(resume_from_checkpoint=str(self.resumed) if by_trainer else None)
            except OSError as error:
                raise DetalignError(
                    f"{error}. The last checkpoint is safe: mend that, and the trial resumes."
                ) from None

    def _begin(self, stack: contextlib.ExitStack, release_checkpoint: Callable[[], None]) -> None:
        setup, scorer, hp = self.setup, self.scorer, self.setup.hp
        scorer.model = self.trainer.model_wrapped
        layout = "packed" if choose_layout(scorer, hp.packing, setup.max_length, training=True).packed else "padded"
        self.artifacts.trial["layout"] = layout
        if layout == "padded" and hp.packing:
            self.artifacts.trial["warnings"].append("This model cannot be packed exactly, so it trained padded.")
        notice(f"Layout: {layout}. Reference: {self.reference.kind}.")
        if self.resumed:
            self._resume(self.resumed)
        else:
            self._check_reference()
            before = zip(self.prompts, self._answers(), strict=True)
            decode = setup.start.tokenizer.decode
            self.artifacts.samples = [{"prompt": decode(ids), "before": text, "after": None} for ids, text in before]
        release_checkpoint()
        if setup.args.get("torch_compile"):
            compile_layers(self.policy, setup.args.get("torch_compile_backend"), setup.args.get("torch_compile_mode"))
        advance = stack.enter_context(progress_bar("Training", self.schedule.steps, self.manifest.step))
        self.trainer.add_callback(callbacks.ShowProgress(advance))

    def _resume(self, folder: Path) -> None:
        notice(f"Resuming after step {self.manifest.step}.")
        self.artifacts.restore(folder)
        if self.scorer.placement.split.uses_dtensors:
            checkpoints.load_split_state(folder, self.trainer)
        if moving := self._moving_weights():
            live.load_twins(moving, folder)

    def _check_reference(self) -> None:
        setup = self.setup
        if self.reference.train and setup.reference_source is setup.start.source:
            streamed = isinstance(setup.train, ExampleStream)
            examples: Any = next(setup.steps_from(0, None)).examples if streamed else setup.train
            agreement.check_agreement(self.scorer, self.reference.train, examples)

    def _moving_weights(self) -> list[Any]:
        scores = self.reference.train
        moves = isinstance(scores, live.LiveScores) and getattr(self.setup.hp, "sync_ref_model", False)
        return live.trained_twins(self.policy, scores.scorer.model) if moves else []  # type: ignore[union-attr]

    def _answers(self) -> list[str]:
        tokens = self.setup.hp.sample_max_new_tokens
        return samples.answer(self.policy, self.scorer, self.setup.start.tokenizer, self.prompts, tokens)

    def _is_a_result(self) -> bool:
        """Whether the checkpoint of this step may become the trial's model."""
        step = self.trainer.state.global_step
        best = self.setup.args.get("load_best_model_at_end") and step == self.tally.best_step
        return bool(best or step == self.schedule.steps or self.runtime_callback.stop == "stopped")

    def _store_checkpoint(self, folder: Path, step: int) -> None:
        trainer = self.trainer
        answers = self._answers() if self._is_a_result() else [None] * len(self.prompts)
        for sample, text in zip(self.artifacts.samples, answers, strict=True):
            sample["after"] = text
        self.artifacts.trial["peak_memory"] = self.scorer.placement.peak_memory()
        if ranks.is_rank_zero():
            self.artifacts.write(folder, trainer.predictions, trainer.held_out, trainer.processing_class)
            for file in self._processor_files:
                shutil.copyfile(file, folder / file.name)
        if moving := self._moving_weights():
            live.save_twins(moving, folder)
        checkpoints.complete(folder, trainer)
        if self.wandb and self._is_a_result():
            self.wandb.log_artifacts(folder / FOLDER)
        self._handover.start(folder, dataclasses.replace(self.manifest, step=step))
        if trainer.control.should_training_stop:  # at its end the Trainer looks through its folder
            self._handover.wait()


def _best_by(setup: Setup, runtime: Runtime) -> tuple[str, bool]:
    """The metric that makes a step the best, and whether smaller is better. By default it is the searcher's."""
    known, goal = validation_metrics(setup.hp) - {"epoch"}, runtime.info.goal
    metric = setup.args.get("metric_for_best_model")
    if metric is None:
        return (goal.metric, goal.smaller_is_better) if goal.metric in known else ("eval_loss", True)
    metric = f"eval_{metric.removeprefix('eval_')}"
    if metric not in known:
        raise InputError(
            f"`training_args.metric_for_best_model`: `{metric}` is never reported. {suggest(metric, known)}"
        )
    return metric, not setup.args.get("greater_is_better", not metric.endswith("loss"))
