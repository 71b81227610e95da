"""Writing an experiment file and running it through the real local runner.

Ranks are forked from one warm parent, which all tests of a pytest process share: the first run pays for the imports.
They see this process's environment and working folder as they are at the call, and write to its file descriptors, so
`capfd` captures them. Monkeypatched code does not reach them.
"""

import json
from pathlib import Path

from detalign.config.yaml_file import dump_yaml
from detalign.storage.run_folder import RunFolder


def write_experiment(path, hyperparameters, method="dpo", slots=1, **sections):
    """`sections` are top-level keys, such as `searcher`."""
    raw = {
        "name": Path(path).stem,
        "entrypoint": f"python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints.{method}",
        "resources": {"slots_per_trial": slots},
        "searcher": {"name": "single", "metric": "eval_loss", "smaller_is_better": True},
        "hyperparameters": hyperparameters,
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(dump_yaml(json.loads(json.dumps(raw | sections, default=str))))
    return Path(path)


def run_experiment(output, hyperparameters, method="dpo", slots=1, **sections):
    """`detalign run`, in this process. Raises the trial's InputError or DetalignError. Calling it again resumes.

    Of the `RunFolder` that it returns, see `.read_summary()`, and `.trial(1).model` and `.trial(1).read_metrics()`.
    """
    from detalign.cli.run import run

    output = Path(output)
    run(write_experiment(output.parent / f"{output.name}.yaml", hyperparameters, method, slots, **sections), output)
    return RunFolder(output)


def on_ranks(work, ranks):
    """Calls `work(ask)`, a module-level function or a `partial` of one, on that many ranks, as torchrun would.

    Returns the values that the ranks passed to `ask`, in the order in which they came.
    """
    from detalign.local.launch import Job, Place

    told = []
    Job(work, Place(ranks, sharers=ranks), told.append).wait()
    return told


def write_pairs(path, count=24):
    """Short model-written pairs, in which the chosen answer is the polite one."""
    rows = [
        {"prompt": f"What is {n} plus one?", "chosen": f"Gladly, it is {n + 1}.", "rejected": "Go away" + "!" * (n % 9)}
        for n in range(count)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
