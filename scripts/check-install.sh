#!/bin/sh
# Installs jaxembed outside the checkout, from a wheel and from its git URL, and runs the demo from each.
set -eu
repository=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
python=$(sh "$repository/scripts/find-python.sh")
"$python" -m venv "$folder/venv"
cd "$folder"
unset PYTHONPATH

venv/bin/pip wheel --quiet --no-deps "$repository"
for source in jaxembed-*.whl "git+file://$repository"; do
    venv/bin/pip install --quiet --no-compile "$source"
    venv/bin/jaxembed demo --steps 20
    venv/bin/pip uninstall --quiet --yes jaxembed
done
