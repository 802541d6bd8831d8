"""ROOT: checks that a block of the manual which follows `<!-- PATH -->` is that file's text."""

import re
import sys
from pathlib import Path

QUOTE = re.compile(r"^<!-- (\S+/\S+) -->\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)

root = Path(sys.argv[1])
quotes = [quote for page in root.glob("docs/*.md") for quote in QUOTE.findall(page.read_text())]
assert quotes
stale = [path for path, text in quotes if (root / path).read_text() != text]
assert not stale, f"the manual's copies of {stale} are out of date"
