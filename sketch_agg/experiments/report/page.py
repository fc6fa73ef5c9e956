"""One HTML page with no script and no outside file. It is built as a tree, so text stays text."""

import base64
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from sketch_agg import files

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_CSS = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f23; background: #fff;
  max-width: 72rem; margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; line-height: 1.25; }
h2 { font-size: 1.25rem; margin: 2.2rem 0 .5rem; border-bottom: 1px solid #d8dce0; }
p, ul { max-width: 48rem; margin: .5rem 0; }
ul { padding-left: 1.2rem; }
nav { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; margin-top: 1rem; }
a { color: #005a8e; }
summary { cursor: pointer; margin: .5rem 0; }
.figures { display: grid; gap: 1.5rem 2.5rem; align-items: start; margin-top: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 26rem), 1fr)); }
figure { margin: 0; }
img { width: 100%; height: auto; }
figcaption, table { font-size: .9rem; }
.scroll { overflow-x: auto; margin-bottom: 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: .25rem .45rem; text-align: right; border-bottom: 1px solid #e6e8eb; }
th { vertical-align: bottom; border-bottom: 2px solid #b8bec4; }
td { white-space: nowrap; }
@media (min-width: 40rem) { th, td { padding: .25rem .8rem; } }
"""


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    content: list[Element]


def element(tag: str, *content: str | Element, **attributes: str) -> Element:
    """`content` is one piece of text, or elements. Write class as class_."""
    node = Element(tag, {name.rstrip("_"): value for name, value in attributes.items()})
    for part in content:
        if isinstance(part, str):
            node.text = part
        else:
            node.append(part)
    return node


def bullets(lines: Iterable[str]) -> Element:
    return element("ul", *(element("li", line) for line in lines))


def table(rows: Sequence[dict[str, str]]) -> Element:
    head = element("tr", *(element("th", name, scope="col") for name in rows[0]))
    body = (element("tr", *(element("td", cell) for cell in row.values())) for row in rows)
    whole = element("table", element("thead", head), element("tbody", *body))
    return element("div", whole, class_="scroll", tabindex="0")


def picture(png: Path, description: str, findings: Sequence[str]) -> Element:
    source = "data:image/png;base64," + base64.b64encode(png.read_bytes()).decode()
    caption = element("figcaption", bullets([*findings, f"Files: {png.name}, {png.stem}.pdf"]))
    return element("figure", element("img", src=source, alt=description), caption)


def write_page(path: Path, title: str, lead: Sequence[str], sections: Sequence[Section]) -> None:
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        element("title", title),
        element("style", _CSS),
    )
    links = (element("a", section.title, href=f"#s{i}") for i, section in enumerate(sections))
    body = element(
        "body",
        element("h1", title),
        *(element("p", paragraph) for paragraph in lead),
        element("nav", *links),
        *(
            element("section", element("h2", section.title, id=f"s{i}"), *section.content)
            for i, section in enumerate(sections)
        ),
    )
    html = ElementTree.tostring(element("html", head, body, lang="en"), "unicode", method="html")
    files.write_text(path, f"<!DOCTYPE html>\n{html}\n")
