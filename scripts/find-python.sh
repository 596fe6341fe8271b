#!/bin/sh
# Prints the path of a Python that is new enough and can make virtual environments.

suitable() {
    "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

if [ -n "$PYTHON" ]; then
    suitable "$PYTHON" && echo "$PYTHON" && exit
    echo "PYTHON=$PYTHON is not Python 3.12 or later with the venv module." >&2
    exit 1
fi

for candidate in python3 python3.12 python3.13 python3.14 python3.15 python \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3 \
    "$(pyenv prefix 3.12 2>/dev/null)/bin/python3" \
    "$(uv python find '>=3.12' 2>/dev/null)"; do
    suitable "$candidate" && echo "$candidate" && exit
done

cat >&2 <<'END'
jaxembed needs Python 3.12 or later, with the venv module, and none was found. Install one with
  uv python install 3.12, or pyenv install 3.12, or apt install python3.12-venv,
or from https://www.python.org/downloads/. Then run make again, or: make PYTHON=/path/to/python
END
exit 1
