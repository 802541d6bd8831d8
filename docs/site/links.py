"""A Sphinx extension that points the manual's links to interfaces at the generated reference.

In the repository, [`Stream`](../modules/device/api/stream.cppm) opens the file that declares the
name. On the site it opens the name's entry, and a name that has no entry is a warning.
"""

import re

from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.util import logging

LINK = re.compile(r"\[`([\w:.]+)`\]\(([^)]+\.(?:cppm|hpp|h|pyi))\)")


def point_at_reference(app: Sphinx, page: str, source: list[str]) -> None:
    def replace(link: re.Match[str]) -> str:
        name, path = link.groups()
        file = (app.srcdir / page).parent / path
        if not file.is_file() or re.split("[:.]", name)[-1] not in file.read_text():
            logging.getLogger(__name__).warning(f"{path} does not have {name}", location=page)
        if file.suffix == ".pyi":
            return f"{{py:obj}}`{name} <tenure.{name}>`"
        return f"{{cpp:any}}`{name} <{'' if file.suffix == '.h' else 'tenure::'}{name}>`"

    source[0] = LINK.sub(replace, source[0])


def report_missing(app: Sphinx, _environment: object, link: pending_xref, _text: object) -> None:
    """Sphinx's own check would also report each standard type in the generated pages."""
    if app.env.doc2path(link.get("refdoc", "index")).suffix == ".md" and link.get("refexplicit"):
        logging.getLogger(__name__).warning(
            f"{link['reftarget']} is not in the reference", location=link
        )


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", point_at_reference)
    app.connect("missing-reference", report_missing)
    return {"parallel_read_safe": True}
