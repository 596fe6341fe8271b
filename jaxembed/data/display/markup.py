"""HTML for notebooks, and tree nodes for `nnx.display`. Every string that is passed in is treated as text."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxembed.data.display import text


def card(
    title: str,
    facts: Iterable[str | None],
    rows: Sequence[Mapping[str, str]] = (),
    notes: Iterable[str | None] = (),
) -> str:
    """Returns the HTML of a title with a line of facts, a table, and notes. The notebook styles the table."""
    heading = f"<b>{html.escape(title)}</b> {html.escape(' · '.join(filter(None, facts)))}"
    footer = "".join(f"<div>{html.escape(note)}</div>" for note in notes if note)
    # The classes keep notebooks from typesetting a name between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{text.table(rows, "html")}{footer}</div>'


def more(shown: int, total: int, noun: str) -> str | None:
    """Returns a note that says how many items were left out, or None if all are shown."""
    return f"… and {text.counted(total - shown, f'more {noun}')}" if total > shown else None


def tree_node(node: Any, fields: Mapping[str, str], path: str | None) -> Any:
    """Implements `__treescope_repr__`. By default, Treescope would read every array to summarize it."""
    import treescope  # comes with Flax

    def as_text(value: str, path: str | None) -> Any:
        parts = treescope.rendering_parts
        return parts.build_one_line_tree_node(parts.abbreviation_color(parts.text(value)), path=path)

    return treescope.repr_lib.render_object_constructor(type(node), fields, path, as_text)
