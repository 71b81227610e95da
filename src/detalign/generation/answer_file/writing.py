"""`detalign generate --data`: several answers to each row of a file, with a judge's scores."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detalign.common.errors import InputError
from detalign.common.terminal import notice, progress_bar, warn
from detalign.config.generation import MOST_ROWS, Sampling
from detalign.config.judge import JudgeSettings
from detalign.config.sections import Source
from detalign.config.server import ServerSettings
from detalign.config.tools import ToolSettings
from detalign.config.user_code import running_files_once
from detalign.data.identity import prefix_identity
from detalign.data.prompts import Asked, Prompt, SkippedRow, counted_reasons, encode_prompts, read_prompts
from detalign.data.tokenize.tokenizer import stop_token_ids
from detalign.generation.answer_file.resuming import JUDGE_IDENTITY, TOOLS, differs_only_by_truncation, must_score_again
from detalign.generation.answer_file.rows import answered_row, skipped_row
from detalign.generation.answer_file.stored_answers import stored_ids, stored_turns
from detalign.generation.completion import Completion, CompletionReader
from detalign.generation.generate import encoder_of, with_system
from detalign.generation.generator import Generator
from detalign.generation.judges import open_judge
from detalign.generation.judges.base import Judge, Response
from detalign.generation.judges.identity import fallible_identities, judge_identity
from detalign.generation.judges.ranking import score_lists
from detalign.generation.responses import respond
from detalign.generation.sampler import Sampler
from detalign.generation.server.served_model import served_model
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.toolbox import Toolbox, tools_identity
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import open_model
from detalign.runtime import sources
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import join_ranks, local_device
from detalign.runtime.storage.output import real_path
from detalign.runtime.storage.resumable import ResumableOutput
from detalign.runtime.storage.scored_by import record_judges

_BATCHES_A_SAVE = {"cpu": 0.25, "cuda": 4}
"""Of `MOST_ROWS` answers on each device. A kill loses no more, and a GPU gets enough prompts to sort by length."""
_TIMEOUT_SECONDS = 1800


@dataclass
class AnswerFile:
    name: str
    data: Source
    output: Path
    sampling: Sampling
    judge: JudgeSettings | None
    tools: ToolSettings
    system: str | None
    overwrite: bool
    trust_remote_code: bool
    cache: Path
    server: ServerSettings | None = None

    @running_files_once()
    def write(self) -> None:
        """In one process, or on every rank that a launcher started. Rank 0 writes the file."""
        join_ranks(local_device(), False, _TIMEOUT_SECONDS)
        with contextlib.closing(ResumableOutput(self.output)) as file:
            ranks.on_rank_zero(file.hold)
            source = ranks.local_rank_zero_first(lambda: sources.resolve(self.name, self.cache))
            self._opened = open_model(source, self.trust_remote_code)
            self._opened.require_language_model()
            self._encoder = encoder_of(self._opened)
            toolbox = self._toolbox = Toolbox.of(self.tools)
            self._agent = Agent(toolbox, self._encoder, self._opened.tokenizer, self.name) if toolbox else None
            if toolbox and not self.judge:
                self.judge = toolbox.with_own_reward(None)
            self._write(file)

    def _write(self, file: ResumableOutput) -> None:
        total, digests = ranks.on_rank_zero(self._read_all)
        settings = digests | ranks.on_rank_zero(self._settings)
        stored = ranks.on_rank_zero(lambda: file.open(settings, self.overwrite))
        asked, room = self._asked(), self._opened.limit - self.sampling.max_new_tokens
        if ranks.on_rank_zero(lambda: differs_only_by_truncation(stored, settings["data"], file.rows(), asked, room)):
            stored["settings"]["data"] = settings["data"]
        done, rescore = stored["rows"], must_score_again(stored, settings, self.judge, self.output)
        if stored["finished"] and not rescore:
            notice(f"{self.output} is finished already. `--overwrite` writes it again.")
            return
        if rescore and done and self.tools.environment:
            raise InputError(
                f"The judge has changed since {self.output} was begun, and the environments of its answers are gone, "
                "so they cannot be scored again. Undo that, give another `--output`, or `--overwrite` to start again."
            )
        file.record(settings)
        has_worked = done > 0 and not rescore
        judge = open_judge(self.judge, self.cache, has_worked, toolbox=self._toolbox) if self.judge else None
        if judge:
            judge.keep_loaded()
            if rescore:
                notice(f"Scoring the {done:,} rows of {self.output} again, since the judge may differ from theirs.")
                self._score_again(file, judge, done)
                ranks.on_rank_zero(lambda: file.commit_revision(settings | {JUDGE_IDENTITY: "unknown"}))
        identities = fallible_identities(self.judge, self.cache)
        ranks.on_rank_zero(lambda: record_judges(self.output, identities))
        if stored["finished"]:
            return
        if done:
            notice(f"Resuming after {done:,} of {total:,} rows.")
        with self._generator() as generator, progress_bar("Answering", total, done) as advance:
            for rows in self._answered(generator, judge, done, lambda count: advance(count, "")):
                ranks.on_rank_zero(functools.partial(file.append, rows))
        ranks.on_rank_zero(file.finish)

    def _settings(self) -> dict[str, Any]:
        """What a resume must keep. The size of a batch is not among them: it may have to be lowered to go on."""
        source, judge = self._opened.source, self.judge
        return self.sampling.model_dump(exclude={"max_tokens_per_batch"}) | {
            "model": source.fingerprint(),
            "system": self.system,
            "generation config": source.answering_fingerprint(),
            "judge": judge and judge.name,
            JUDGE_IDENTITY: judge and judge_identity(judge, self.cache),
            TOOLS: tools_identity(self.tools) if self._toolbox else None,
        }

    def _asked(self, skip: int = 0, quiet: bool = True) -> Iterator[Asked | SkippedRow]:
        rows = itertools.islice(read_prompts(self.data, self._opened.tokenizer, self.cache, quiet), skip, None)
        prompts = (with_system(row, self.system) if isinstance(row, Prompt) else row for row in rows)
        if toolbox := self._toolbox:
            prompts = (toolbox.offered_to(row) if isinstance(row, Prompt) else row for row in prompts)
        return encode_prompts(prompts, [self._encoder], self.sampling.max_new_tokens, quiet)

    def _rows_a_save(self, device: str) -> int:
        return ranks.count() * max(int(_BATCHES_A_SAVE[device] * MOST_ROWS // self.sampling.answers), 1)

    def _read_all(self) -> tuple[int, dict[str, str]]:
        """The count of rows and their hashes. A broken row shows here, before any weights are read."""
        total, skipped, notes = 0, Counter[str](), Counter[str]()
        digest, of_skipped = hashlib.sha256(), hashlib.sha256()  # two, since stored files may have only the first
        for asked in self._asked(quiet=False):
            total += 1
            if isinstance(asked, SkippedRow):
                skipped[asked.reason] += 1
                digest.update(asked.reason.encode())
                of_skipped.update(json.dumps(asked.columns, default=str).encode())
                continue
            prompt, (ids,) = asked
            has_no_template = prompt.token_ids is not None or prompt.conversation.plain
            if self.system and has_no_template:
                raise InputError(f"{prompt.origin} is plain text or token ids, which take no `--system`. Leave it out.")
            digest.update(prefix_identity(ids).tobytes() + json.dumps(prompt.columns, default=str).encode())
            notes["keep their own system turn"] += bool(self.system and prompt.messages[0]["content"] != self.system)
            notes["are plain text or token ids, and are written as a user's text"] += has_no_template
        if skipped.total() == total:
            raise InputError(f"{self.data.path} has no prompt to answer ({counted_reasons(skipped)}).")
        for note, count in (+notes).items():
            warn(f"{count:,} prompts {note}.")
        return total, {"data": digest.hexdigest(), "skipped rows": of_skipped.hexdigest()}

    def _generator(self) -> contextlib.AbstractContextManager[Generator]:
        if not self.server:
            return contextlib.nullcontext(
                Sampler(InferenceModel.whole(self._opened).generator(), self._opened.tokenizer)
            )
        first = next(one.ids[0] for one in self._asked() if isinstance(one, Asked))
        return served_model(self._opened, self.server, self.sampling, first, self.cache)

    def _answered(
        self, generator: Generator, judge: Judge | None, done: int, progress: Callable[[int], None]
    ) -> Iterator[list[dict[str, Any]]]:
        """The output's rows, a few batches at a time."""
        tokenizer, remaining = self._opened.tokenizer, self._asked(done)
        device = "cuda" if self.server else local_device().type
        size = self._rows_a_save("cpu" if self.tools.environment else device)  # each answer holds an environment
        while chunk := list(itertools.islice(remaining, size)):
            # Keyed by the row's number, so that a prompt that is repeated gets other answers.
            usable = {number: asked for number, asked in enumerate(chunk, done) if isinstance(asked, Asked)}
            prompts, ids = [one.prompt for one in usable.values()], [one.ids[0] for one in usable.values()]
            advance = functools.partial(lambda before, count: progress(before + count), done)
            lists = respond(generator, self._agent, prompts, ids, self.sampling, list(usable), progress=advance)
            scores = score_lists(judge, lists) if judge else [None] * len(lists)
            folder = real_path(self.output).parent
            answered = map(functools.partial(answered_row, self._encoder, tokenizer, folder), lists, scores)
            yield [next(answered) if isinstance(asked, Asked) else skipped_row(asked, bool(judge)) for asked in chunk]
            done += len(chunk)
            if len(usable) < len(chunk):
                progress(done)

    def _score_again(self, file: ResumableOutput, judge: Judge, count: int) -> None:
        tokenizer, stored, asked = self._opened.tokenizer, file.rows(), self._asked()
        reader, size = CompletionReader(tokenizer, stop_token_ids(tokenizer)), self._rows_a_save("cpu")

        def response(one: Asked | SkippedRow, answer: Any, finished: bool) -> Response:
            assert one.prompt  # the data is the same, and the row was answered
            if self._agent:
                turns = stored_turns(answer, finished, one.prompt.conversation, self._encoder, tokenizer)
                return Response(*self._agent.replay(reader, one.prompt, turns, self.sampling.max_new_tokens))
            prompt_ids = one.ids[0] if isinstance(one, Asked) else np.empty(0, np.int32)
            ids = stored_ids(answer, finished, one.prompt.conversation, self._encoder, tokenizer)
            return Response(one.prompt, reader.read(prompt_ids, ids) if ids else Completion([], "", False))

        with progress_bar("Scoring", count, 0) as advance:
            for start in range(0, count, size):
                rows = ranks.on_rank_zero(lambda: list(itertools.islice(stored, size)))
                found = [(row, one) for row, one in zip(rows, asked, strict=False) if row["responses"]]
                lists = [
                    [response(one, *answer) for answer in zip(row["responses"], row["finished"], strict=True)]
                    for row, one in found
                ]
                for (row, _), scores in zip(found, score_lists(judge, lists), strict=True):
                    row["scores"] = scores
                ranks.on_rank_zero(functools.partial(file.revise, rows, first=not start))
                advance(start + len(rows), "")
