# Determined sources this file in each container before the entrypoint starts. It puts the uploaded detalign on the
# path and, unless the image has them, installs its dependencies in an environment of their own.
# shellcheck shell=bash
{ set +x; } 2>/dev/null # Determined traces the hook, and a trace would show any token set here

detalign_project=$PWD
if [ -d vendor/src/detalign ]; then
    detalign_project=$PWD/vendor # a folder from `detalign init`
fi

detalign_has_dependencies() {
    python3 - "$detalign_project/pyproject.toml" 2>/dev/null <<'PYTHON'
import sys, tomllib
from importlib.metadata import version
from packaging.requirements import Requirement

with open(sys.argv[1], "rb") as file:
    listed = map(Requirement, tomllib.load(file)["project"]["dependencies"])
needed = [one for one in listed if not one.marker or one.marker.evaluate()]
sys.exit(not all(one.specifier.contains(version(one.name), prereleases=True) for one in needed))
PYTHON
}

detalign_install_dependencies() {
    # The same path on every node: the deepspeed launcher hands the first node's PATH to the others.
    local home=${TMPDIR:-/tmp}/detalign-environment-${DET_ALLOCATION_ID:-$$}
    local uv=$home/uv/bin/uv
    echo "Installing detalign's dependencies. An image built from the Dockerfile starts faster."
    if [ -n "${DETALIGN_CACHE:-}" ]; then
        export UV_CACHE_DIR=${UV_CACHE_DIR:-$DETALIGN_CACHE/.uv}
    fi
    if [ -n "${PIP_INDEX_URL:-}" ]; then
        export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}
    fi
    # uv downloads a Python when the image's is too old, as that of Determined's default image is.
    python3 -m pip install --quiet --target "$home/uv" uv &&
        "$uv" venv --quiet --no-project --python '>=3.11,<3.13' "$home/venv" &&
        "$uv" pip install --quiet --python "$home/venv" --link-mode "${UV_LINK_MODE:-hardlink}" \
            --requirements "$detalign_project/pyproject.toml" --extra images \
            --constraints "$detalign_project/constraints.txt" ||
        return 1
    export PATH=$home/venv/bin:$PATH DET_PYTHON_EXECUTABLE=$home/venv/bin/python3
    # NVIDIA's images put their own torch's libraries first, and a newer torch cannot load those.
    LD_LIBRARY_PATH=$(tr : '\n' <<<"${LD_LIBRARY_PATH:-}" | sed '/-packages\/torch/d' | paste -sd:)
}

if ! detalign_has_dependencies && ! detalign_install_dependencies; then
    echo "Error: could not install detalign's dependencies. Where nodes have no internet, build the Dockerfile" \
        "and name the image in environment.image." >&2
    return 1
fi

export PYTHONPATH=$detalign_project/src:$detalign_project${PYTHONPATH:+:$PYTHONPATH}

# DeepSpeed's launcher counts a node's CPU ranks by this variable.
if [ -n "${DET_SLOT_IDS:-}" ]; then
    LOCAL_SIZE=$(tr , '\n' <<<"$DET_SLOT_IDS" | wc -l)
    export LOCAL_SIZE
fi
