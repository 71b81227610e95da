"""pyproject.toml lists what the source uses, in the versions that are tested."""

import re
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIRED = {
    canonicalize_name(one.name): one.specifier
    for one in map(Requirement, PROJECT["dependencies"] + EXTRAS["images"] + EXTRAS["slurm"] + EXTRAS["tasks"])
}
PINNED = dict(re.findall(r"^([\w-]+)==([\w.]+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))


def test_the_dependencies_are_those_that_the_source_imports():
    source = "".join(file.read_text() for top in ("src", "checkpoints_util") for file in (ROOT / top).rglob("*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)(?=[\w.]*(?: import | as |$))", source, re.MULTILINE))
    imported -= {"detalign", "checkpoints_util", "compression", *sys.stdlib_module_names}
    imported -= {"open_r1"}  # in a file that `init --from` writes for the user
    renamed = {"yaml": "pyyaml", "PIL": "pillow", "backports": "backports-zstd"}
    used_by_libraries = {"tensorboard", "torchvision"}
    assert {renamed.get(name, canonicalize_name(name)) for name in imported} == REQUIRED.keys() - used_by_libraries


def test_each_range_starts_at_a_tested_version():
    [recipe] = re.findall(r"^\$\(SERVERS\)/oldest:.*?\n\n", (ROOT / "Makefile").read_text(), re.MULTILINE | re.DOTALL)
    tested = PINNED | dict(re.findall(r"([\w-]+)==([\d.]+)", recipe))
    for name, versions in REQUIRED.items():
        [start] = (Version(one.version) for one in versions if one.operator in (">=", "=="))
        oldest = Version(tested[name])
        assert PINNED[name] in versions and (start.major, start.minor) == (oldest.major, oldest.minor), name
