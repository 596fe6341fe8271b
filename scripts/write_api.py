"""Rewrites the lists in docs/api.md from the code. The text around them is left as it is."""

import dataclasses
import importlib
import inspect
import pathlib
import re
import typing
from collections.abc import Iterator
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/api.md"
_LIST = re.compile(r"<!-- (jaxembed[\w.]*|results) -->\n.*?<!-- end -->", re.DOTALL)
# The library makes these, so their constructors are private.
_MADE_BY_US = {"QuantizedTables", "ShardingPlan", "SparseGrad", "TableParam", "Tables"}
_HOOKS = {"setup", "tree_flatten_with_keys", "tree_unflatten"}  # for Flax and JAX
_OPERATORS = {"__call__", "__getitem__"}


def exports(module: str = "jaxembed") -> dict[str, dict[str, Any]]:
    """Every public module's functions and classes, by name."""
    found: dict[str, dict[str, Any]] = {module: {}}
    for name in (loaded := importlib.import_module(module)).__all__:
        if inspect.ismodule(value := getattr(loaded, name)):
            found |= exports(value.__name__)
        else:
            found[module][name] = value
    return found


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties that this package gives a class."""
    found: dict[str, Any] = {}
    for base in filter(_is_ours, cls.__mro__):
        for name, value in vars(base).items():
            is_public = name in _OPERATORS or not (name.startswith("_") or name in _HOOKS)
            is_code = inspect.isroutine(value) or hasattr(value, "fget")
            if is_public and is_code and name not in getattr(cls, "__dataclass_fields__", ()):
                value = getattr(value, "wrapped", value)  # as Linen wraps a property
                found.setdefault(name, value if inspect.isdatadescriptor(value) else getattr(cls, name))
    return found


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").split(".")[0] == "jaxembed"


def _fields(cls: type) -> list[str]:
    names = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [name for name in getattr(cls, "_fields", names) if not name.startswith("_")]


def _default(value: Any) -> str:
    return "..." if value is ... else getattr(value, "__name__", None) or repr(value).replace("'", '"')


def _arguments(value: Any) -> str:
    if not (inspect.isroutine(value) or inspect.isclass(value)) or hasattr(value, "attrname"):
        return ""
    is_own = inspect.isclass(value) and not hasattr(value, "_fields")  # NNX hides them behind a metaclass
    written, starred = [], False
    for x in inspect.signature(value.__init__ if is_own else value).parameters.values():
        if x.name == "self" or (x.name in ("parent", "name") and hasattr(value, "setup")):  # Linen adds those
            continue
        if x.kind is x.KEYWORD_ONLY and not starred:
            written.append("*")
        starred |= x.kind in (x.KEYWORD_ONLY, x.VAR_POSITIONAL)
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "")
        written.append(stars + x.name + ("" if x.default is x.empty else f"={_default(x.default)}"))
    return f"({', '.join(written)})"


def _summary(name: str, value: Any) -> str:
    """The first sentence of a docstring."""
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # as dataclasses make up
        raise ValueError(f"{name} is public, but has no docstring; give it one.")
    paragraph = " ".join(inspect.cleandoc(value.__doc__).split("\n\n")[0].split())
    return re.match(r"(?:`[^`]*`|.)*?(?:\.(?= |$)|$)", paragraph)[0].replace("|", r"\|")


def _link(label: str, value: Any) -> str:
    return f"[`{label}`](../{inspect.unwrap(value).__module__.replace('.', '/')}.py)"


def _rows(names: dict[str, Any]) -> Iterator[str]:
    yield "| Name | Arguments | Summary |\n| --- | --- | --- |"
    for name, value in sorted(names.items(), key=lambda item: (not inspect.isclass(item[1]), item[0])):
        lines = [
            (_link(name, value), "" if name in _MADE_BY_US else _arguments(value), _summary(name, value))
        ]
        for member, code in (members(value) if inspect.isclass(value) else {}).items():
            lines.append((f"&emsp;`.{member}`", _arguments(code), _summary(f"{name}.{member}", code)))
        for label, arguments, summary in lines:
            yield f"| {label} | {f'`{arguments}` ' if arguments else ''}| {summary} |"


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in typing.get_args(annotation):
        for each in part if isinstance(part, list) else [part]:
            yield from _types_in(each)


def _results(public: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Records that are not exported, but whose fields callers read."""
    known = {id(value) for names in public.values() for value in names.values()}
    sources: dict[type, list[str]] = {}
    for name, value in (pair for names in public.values() for pair in names.items()):
        owned = members(value) if inspect.isclass(value) else {}
        for label, code in {name: value, **{f"{name}.{x}": y for x, y in owned.items()}}.items():
            for kind in _types_in(getattr(code, "__annotations__", {}).get("return")):
                if inspect.isclass(kind) and _is_ours(kind) and id(kind) not in known and _fields(kind):
                    sources.setdefault(kind, []).append(f"`{label}`")
    yield "| Result of | Fields |\n| --- | --- |"
    for kind, labels in sources.items():
        if kind.__name__ not in ("PendingDecay", "PerTable"):  # which are only passed on
            fields = ", ".join(f"`{name}`" for name in [*_fields(kind), *members(kind)])
            yield f"| {', '.join(labels)} | {_link(kind.__name__, kind)}: {fields} |"


def rewrite(page: str) -> str:
    public = exports()
    lists = {module: _rows(names) for module, names in public.items()} | {"results": _results(public)}
    if odd := sorted(set(lists) ^ set(_LIST.findall(page))):
        raise ValueError(
            f"Add or remove the section with '<!-- {odd[0]} -->' and '<!-- end -->' in {PAGE.name}."
        )
    return _LIST.sub(lambda x: "\n".join([f"<!-- {x[1]} -->", "", *lists[x[1]], "", "<!-- end -->"]), page)


if __name__ == "__main__":
    PAGE.write_text(rewrite(PAGE.read_text("utf-8")), "utf-8")
