"""Prints the public API of the `bucketry` crate, one item a line, from rustdoc's pages.

Rustdoc's JSON needs a nightly compiler and leaves out what other crates define, which is most of it.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What follows these headings is the same for every type, or belongs to another.
ENDS = re.compile(r'id="(?:blanket-implementations|deref-methods[^"]*)"')
HEADER = re.compile(r'<(h[34]) class="code-header">(.*?)</\1>', re.DOTALL)
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
# Auto traits that no program on a stable compiler can name, or that nothing here promises.
UNPROMISED = re.compile(
    r"\b(?:Freeze|UnsafeUnpin|UnwindSafe|RefUnwindSafe|StructuralPartialEq) for"
)
# Their methods are another crate's to list.
FOREIGN = {"FromSql", "ToSql", "SqlRow", "Result"}


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>", "", markup, flags=re.DOTALL)
    plain = html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div")))
    spaced = " ".join(plain.replace("ⓘ", "").split())
    return spaced.replace("]pub", "] pub").replace("( ", "(").replace(", )", ")").rstrip(",")


def items(page: str) -> Iterator[str]:
    page = ENDS.split(page)[0]
    yield from (text(found) for found in DECLARATION.findall(page))
    inherent = False
    for level, markup in HEADER.findall(page):
        line = text(markup)
        if level == "h3":
            inherent = line.startswith("impl") and " for " not in line
            if line.startswith("impl") and not inherent and not UNPROMISED.search(line):
                yield line
        elif inherent or line.startswith("type "):
            yield line


def main(docs: Path) -> None:
    index = (docs / "all.html").read_text(encoding="utf-8")
    for link in sorted(set(re.findall(r'href="((?:\w+/)*\w+\.\w+\.html)"', index))):
        name = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
        page = (docs / link).read_text(encoding="utf-8")
        for line in ["re-exported"] if name in FOREIGN else sorted(set(items(page))):
            print(f"{name}: {line}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
