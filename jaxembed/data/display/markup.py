"""HTML for notebooks, and tree nodes for `nnx.display`.

Text keeps the page's colour and fills are translucent, so any theme will do. Styles are inline, and a viewer
that strips them is left with a plain table.
"""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxembed.data.display import text

_FILL = "#3b82f6"
_LEFT = "text-align:left"


class Html(str):
    """Markup. Any other string is text, and gets escaped."""


def join(*parts: str) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def element(tag: str, *parts: str, **attributes: Any) -> Html:
    written = "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items() if value)
    return Html(f"<{tag}{written}>{join(*parts)}</{tag}>")


def name(given: str) -> Html:
    """As code, which notebooks do not search for formulas between dollar signs."""
    return element("code", text.short(given), style="background:none;color:inherit;padding:0")


def faint(*parts: str) -> Html:
    return element("span", *parts, style="opacity:.7")


def left(*parts: str, span: int | None = None) -> Html:
    return element("td", *parts, style=_LEFT, colspan=span)


def right(*parts: str) -> Html:
    return element("td", *parts, style="text-align:right")


def filled(*parts: str) -> Html:
    """A cell that holds data, so that the outline of the data shows."""
    return element("td", *parts, style=f"text-align:right;background:{_FILL}38")


def bar(share: float) -> Html:
    """A cell with a bar, for a share from 0 to 1."""
    style = f"height:.7em;width:{max(6 * share, 0.1):.2f}em;background:{_FILL}"
    return left(element("div", style=style) if share else "")


def card(
    title: str,
    facts: Iterable[str | None],
    header: Sequence[str] = (),
    rows: Sequence[Sequence[Html]] = (),
    notes: Iterable[str | None] = (),
) -> str:
    """A title with facts, a table of cells, and notes below it. Empty facts and notes are left out.

    Headings that end in ">" stand over numbers, and are aligned to the right. The last spans the rest.
    """
    parts = [element("div", element("b", title), " ", " · ".join(filter(None, facts)))]
    if rows:
        width = max(len(header), *map(len, rows))
        spans = [None] * (len(header) - 1) + [width - len(header) + 1]
        headings = [
            element("th", x.rstrip(">"), style="text-align:right" if x.endswith(">") else _LEFT, colspan=span)
            for x, span in zip(header, spans, strict=True)
        ]
        lines = [element("tr", *cells, style="background:none") for cells in rows]
        parts.append(
            element(
                "table",
                element("thead", element("tr", *headings)),
                element("tbody", *lines),
                cellpadding=4,
                style="border-collapse:separate;border-spacing:2px;white-space:nowrap;margin:.3em 0;"
                "color:inherit;font:inherit;table-layout:auto",
            )
        )
    parts += [element("div", note if isinstance(note, Html) else faint(note)) for note in notes if note]
    return str(element("div", *parts, style="font:13px system-ui,sans-serif;overflow-x:auto"))


def more(shown: int, total: int, noun: str) -> str | None:
    return f"… and {text.counted(total - shown, f'more {noun}')}" if total > shown else None


def tree_node(node: Any, fields: Mapping[str, str], path: str | None) -> Any:
    """For `__treescope_repr__`. Treescope would otherwise take statistics over every array."""
    import treescope  # comes with Flax

    def as_text(value: str, path: str | None) -> Any:
        parts = treescope.rendering_parts
        return parts.build_one_line_tree_node(parts.abbreviation_color(parts.text(value)), path=path)

    return treescope.repr_lib.render_object_constructor(type(node), fields, path, as_text)
