"""What a trial's job asks Slurm for, from `resources` and the `slurm` section."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.secrets import credentials_in, redact_text
from detalign.common.terminal import visible, warn
from detalign.data.report.summary import counted
from detalign.experiment.file import Experiment
from detalign.runtime.slurm import SlurmNode, gpus_in

UNSEEN = " cannot write to the folder of this run."
"""In a job's log, after the name of a node."""
_MOST_CPUS_FOR_A_GPU = 8
_SHORT = {
    "a": "array", "A": "account", "c": "cpus-per-task", "C": "constraint", "D": "chdir", "e": "error", "G": "gpus",
    "J": "job-name", "M": "clusters", "n": "ntasks", "N": "nodes", "o": "output", "p": "partition", "q": "qos",
    "Q": "quiet", "t": "time", "W": "wait",
}  # fmt: skip
_SIZE = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus", "gpus-per-node", "gpus-per-task")
_REFUSED = {
    **dict.fromkeys(_SIZE, "Set `resources.slots_per_trial`, `slurm.slots_per_node` and `slurm.gpu_type` instead."),
    **dict.fromkeys(("export", "export-file"), "Jobs get the variables of the shell that submits them."),
    **dict.fromkeys(("output", "error"), "The logs go to the run's folder."),
    **dict.fromkeys(("no-requeue", "signal"), "A trial saves before its time limit, and requeues itself."),
    **dict.fromkeys(("array", "job-name", "parsable", "quiet", "test-only", "wait", "wrap"), "Remove it."),
    "chdir": "Jobs run in the folder from which you submit them.",
    "clusters": "Set the variable SLURM_CLUSTERS instead.",
}
_VARIABLES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "time": "TIMELIMIT"}
"""sbatch's variables are otherwise named after their options."""
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class JobRequest:
    nodes: int
    ranks_per_node: int
    uses_gpus: bool
    gpus_per_node: str | None
    """As sbatch takes it, such as `a100:4`. None too if the user asks for them with `--gres`, as some sites demand."""
    cpus_per_rank: int | None
    partition: str | None
    arguments: list[str]
    """The user's own, a word each."""

    def __str__(self) -> str:
        each = counted(self.ranks_per_node, "GPU" if self.uses_gpus else "CPU rank")
        return f"{counted(self.nodes, 'node')} with {each}" + " each" * (self.nodes > 1)

    def parameters(self, logs: Path) -> dict[str, Any]:
        """For submitit, whose defaults would set a time limit of five minutes, a signal and an accounting key."""
        can_write = f'test -w "$0" || {{ echo "$SLURMD_NODENAME{UNSEEN}"; exit 1; }}'
        return {
            "nodes": self.nodes,
            "ntasks_per_node": self.ranks_per_node,
            "gpus_per_node": self.gpus_per_node,
            "cpus_per_task": self.cpus_per_rank,
            "partition": self.partition,
            "time": None,
            "wckey": None,
            "stderr_to_stdout": True,
            # Some clusters preempt a job with its own `--signal`. With `@0` it is sent at no other time.
            "additional_parameters": {"requeue": True, "export": "ALL", "signal": "TERM@0"},
            "setup": [
                f"#SBATCH {shlex.join(self.arguments)}",
                # Slurm 22.05 and 23.02 do not hand this on to srun.
                '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
                # A task that cannot open its log never starts, and the others would wait for it.
                f"srun --export=ALL {shlex.join(['sh', '-c', can_write, str(logs)])} || exit",
            ],
            "srun_args": ["--kill-on-bad-exit=1", "--export=ALL", "--open-mode=append"],
        }

    def environment(self) -> dict[str, str]:
        """This process's, less the variables that would override the job script, or that describe another job."""
        ours = [*_REFUSED, *_options(self.arguments), *["partition"] * bool(self.partition)]
        overriding = {f"SBATCH_{_VARIABLES.get(name) or name.upper().replace('-', '_')}" for name in ours}
        in_a_job = ("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
        # submitit would log that a job has completed successfully, whatever became of its trial.
        return {"SUBMITIT_LOG_LEVEL": "ERROR"} | {
            name: value
            for name, value in os.environ.items()
            if name in _FINDS_THE_CLUSTER or not (name in overriding or name.startswith(in_a_job))
        }


def request_for(experiment: Experiment, cluster: list[SlurmNode]) -> JobRequest:
    """`slurm` and `resources` have been checked as a master checks them."""
    section = experiment.raw.get("slurm") or {}
    arguments = _checked_words(section.get("sbatch_args") or [])
    options, gpu_type = _options(arguments), section.get("gpu_type")
    if gpu_type and not re.fullmatch(r"[\w.+-]+", gpu_type):
        raise InputError(f"`slurm.gpu_type` is {gpu_type!r}. Give a type that `sinfo -o %G` lists, such as a100.")
    partition = None if "partition" in options else _partition_of_pool(experiment, cluster)
    named = options.get("partition") or partition or os.environ.get("SBATCH_PARTITION")
    nodes = [node for node in cluster if (node.partition in named.split(",") if named else node.is_default)]

    own_gpus = sum(gpus_in(options.get("gres", "")).values())
    uses_gpus = bool(gpu_type or own_gpus) or any(node.gpus for node in cluster)
    uses_gpus &= not experiment.first_trial().training_args.get("use_cpu")

    def slots_of(node: SlurmNode) -> int:
        return (node.gpus.get(gpu_type, 0) if gpu_type else sum(node.gpus.values())) if uses_gpus else node.cpus

    if not named and not any(map(slots_of, nodes)):  # many sites choose the partition by what a job asks for
        nodes = cluster
    # Where no node fits, Slurm's refusal says so.
    asked = section.get("slots_per_node") or own_gpus
    per_node = _ranks_per_node(experiment.slots, asked, max(map(slots_of, nodes), default=0))
    if own_gpus and (own_gpus != per_node or gpu_type):
        raise InputError(
            f"`--gres` in `slurm.sbatch_args` asks for {own_gpus} GPU(s) on each node, and a node runs {per_node} "
            "rank(s). Make them equal, and name a type only in `--gres`. Or leave the GPUs out of it."
        )
    shares = [node.cpus // sum(node.gpus.values()) for node in nodes if uses_gpus and slots_of(node) >= per_node]
    has_own_cpus = options.keys() & {"cpus-per-task", "cpus-per-gpu"}
    return JobRequest(
        nodes=experiment.slots // per_node,
        ranks_per_node=per_node,
        uses_gpus=uses_gpus,
        gpus_per_node=(f"{gpu_type}:{per_node}" if gpu_type else str(per_node)) if uses_gpus and not own_gpus else None,
        cpus_per_rank=max(min(_MOST_CPUS_FOR_A_GPU, *shares), 1) if shares and not has_own_cpus else None,
        partition=partition,
        arguments=arguments,
    )


def _ranks_per_node(slots: int, asked: int | None, most: int) -> int:
    """Unless asked, on as few nodes as can hold equal shares."""
    if not asked:
        return max(count for count in range(1, min(most or slots, slots) + 1) if slots % count == 0)
    if slots > asked and slots % asked:
        raise InputError(
            f"`resources.slots_per_trial` is {slots}, which nodes of {asked} slots cannot share equally. "
            "Make it a multiple of `slurm.slots_per_node`."
        )
    return min(asked, slots)


def _partition_of_pool(experiment: Experiment, cluster: list[SlurmNode]) -> str | None:
    """Determined on Slurm names its pools after the partitions."""
    pool = (experiment.raw.get("resources") or {}).get("resource_pool")
    if pool and not any(node.partition == pool for node in cluster):
        warn(f"`resources.resource_pool` is `{pool}`, which is no partition of this Slurm. Jobs go to the default one.")
        return None
    return pool or None


def _checked_words(given: list[str]) -> list[str]:
    if any(credentials_in(given)) or any(redact_text(text) != text for text in given):
        raise InputError(
            "there is a credential in `slurm.sbatch_args`, which would be written into the job script. "
            "Export it in your shell instead, since jobs get its variables."
        )
    words = []
    for text in given:
        if "\n" in text or visible(text) != text:
            raise InputError(f"`slurm.sbatch_args`: {text!r} has a line break or another control character. Remove it.")
        try:
            words += shlex.split(text)
        except ValueError as error:
            raise InputError(f"`slurm.sbatch_args`: {text!r} cannot be read: {error}.") from None
    options = _options(words)
    if refused := options.keys() & _REFUSED.keys():
        raise InputError(f"`slurm.sbatch_args` cannot have `--{min(refused)}`. {_REFUSED[min(refused)]}")
    return words


def _options(words: list[str]) -> dict[str, str]:
    """By their long names, each with the value that is attached to it, or else with the next word."""
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            options[name] = value or following
        elif word.startswith("-") and word[1:2] in _SHORT:
            options[_SHORT[word[1]]] = word[2:] or following
    return options
