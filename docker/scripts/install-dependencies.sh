#!/bin/sh
# Install the project's dependencies at their pinned versions, with the right build of torch.
# Usage: [TORCH_INDEX_URL=…] install-dependencies.sh cpu|cuda FOLDER_WITH_PYPROJECT_AND_CONSTRAINTS
set -eu
target=$1
cd "$2"
export PIP_NO_CACHE_DIR=1

if [ -n "${TORCH_INDEX_URL:-}" ]; then
    pip install --constraint constraints.txt --index-url "$TORCH_INDEX_URL" --no-deps torch
elif [ "$target" = cpu ]; then
    echo "The default build of torch brings gigabytes of CUDA libraries. For the cpu target, pass" >&2
    echo "--build-arg TORCH_INDEX_URL=URL with the CPU index from PyTorch's installation page." >&2
    exit 1
fi

# Install the requirements of the extra that is named, or with no name the project's own.
install() {
    python - "$@" >requirements.txt <<'PYTHON'
import sys
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
requirements = project["optional-dependencies"][sys.argv[1]] if sys.argv[1:] else project["dependencies"]
print(*requirements, sep="\n")
PYTHON
    pip install --constraint constraints.txt --requirement requirements.txt
}

install

build=$(python -c 'import torch; print("cuda" if torch.version.cuda else "cpu")')
if [ "$build" != "$target" ]; then
    echo "The $target target got a $build build of torch; check TORCH_INDEX_URL." >&2
    exit 1
fi

if [ "$target" = cuda ]; then
    install "$(python -c 'import torch; print("cu" + torch.version.cuda[:2])')"
fi
