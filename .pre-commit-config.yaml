# Set up with `make lint`, which creates .venv, and `pre-commit install`.
# The hooks use the tools in .venv, so their versions are those that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check --fix
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, jupyter, toml]
        pass_filenames: false
