"""ROOT: checks the manual's copies of code.

A block that follows `<!-- PATH -->` is that file's text. After `<!-- from PATH -->` it is some of
the file's lines, with less indentation.
"""

import re
import sys
from pathlib import Path
from textwrap import indent

QUOTE = re.compile(r"^<!-- (from )?(\S+/\S+) -->\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)


def is_current(is_excerpt, path, text):
    source = (root / path).read_text()
    if not is_excerpt:
        return source == text
    return any("\n" + indent(text, " " * width) in source for width in (0, 2, 4, 8))


root = Path(sys.argv[1])
pages = [root / "README.md", *root.glob("docs/**/*.md")]
quotes = [quote for page in pages for quote in QUOTE.findall(page.read_text())]
assert quotes
stale = [quote[1] for quote in quotes if not is_current(*quote)]
assert not stale, f"the manual's copies of {stale} are out of date"
