"""A Sphinx extension that writes the pages of the reference for the modules, `tenure::cu` and C."""

import re
import shutil
from pathlib import Path

from interfaces import Entry, Interfaces
from sphinx.application import Sphinx
from sphinx.util import logging

ROOT = Path(__file__).resolve().parents[2]
PLUGIN_NAMES = """backend::Manifest backend::Registrar backend::Service backend::ServiceLookup
backend::Lease backend::abi_version DeferralScope"""
ON_SIGNATURES = (
    "In signatures, a ``backend::Region`` takes a ``Buffer`` or a ``Tensor``, "
    "and you never write a ``detail::`` type yourself."
)
DIRECTIVE_OPTIONS = {
    "class": "   :members:\n   :protected-members:\n",
    "struct": "   :members:\n",
    "group": "   :content-only:\n",
    "concept": "",
}


def exported_names() -> dict[str, list[str]]:
    """The names that `import tenure` gives, under the headings of modules/tenure.cppm."""
    exports = (ROOT / "modules/tenure.cppm").read_text()
    exports = re.sub(
        r"namespace dtype \{.*?// namespace dtype", "tenure::dtype", exports, flags=re.S
    )
    return {
        title: re.findall(r"tenure::\w+", names)
        for title, names in re.findall(r"^// (.+)\n(using (?:.+\n)+)", exports, flags=re.M)
    }


def heading(title: str, underline: str) -> str:
    return f"{title}\n{underline * len(title)}\n\n"


def section(entry: Entry) -> str:
    title = heading(entry.name.removeprefix("tenure::"), "-")
    # Breathe declares a class by its whole name, but a group's members in the current namespace.
    namespace = entry.name.rpartition("::")[0] if entry.kind == "group" else ""
    title += f".. cpp:namespace:: {namespace or 'nullptr'}\n\n"
    return f"{title}.. doxygen{entry.kind}:: {entry.name}\n{DIRECTIVE_OPTIONS[entry.kind]}\n"


def write_pages(app: Sphinx) -> None:
    interfaces = Interfaces(ROOT, Path(app.config.breathe_projects["tenure"]).parent)
    folder = app.srcdir / "reference/generated"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "modules").mkdir(parents=True)

    def write(page: str, title: str, introduction: str, names: list[str]) -> None:
        sections = "".join(section(interfaces.publish(name)) for name in names)
        (folder / f"{page}.rst").write_text(f"{heading(title, '=')}{introduction}\n\n{sections}")

    topics = exported_names()
    topics["Writing a plugin"] = [f"tenure::{name}" for name in PLUGIN_NAMES.split()]
    pages = {title: "modules/" + title.lower().replace(" ", "-") for title in topics}
    for title, names in topics.items():
        module = "tenure.plugin" if "backend" in names[0] else "tenure"
        write(pages[title], title, f"These names need ``import {module};``. {ON_SIGNATURES}", names)
    contents = ".. toctree::\n\n" + "".join(f"   {page}\n" for page in pages.values())
    write("modules", "C++ modules", contents, [])

    write(
        "cu",
        "tenure::cu, for nvcc",
        "These names need ``#include <tenure/cu.hpp>``. They are in the namespace ``tenure::cu``.",
        interfaces.names_in("tenure::cu"),
    )
    write(
        "c",
        "C",
        "These names need ``#include <tenure/tenure.h>``. Start with :cpp:type:`tenure_handle`.",
        interfaces.names_in("tenure.h"),
    )
    write(
        "kernels",
        "Inside a kernel",
        "This needs ``#include <tenure/strided.hpp>``, under NVRTC, nvcc or a host compiler.",
        ["tenure::Strided"],
    )
    write(
        "extensions",
        "C++ extensions for Python",
        "These names need ``#include <tenure/python.hpp>``. Hold the GIL for every call.",
        interfaces.names_in("tenure::python"),
    )
    interfaces.save_index()
    for problem in interfaces.problems:
        logging.getLogger(__name__).warning(problem)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", write_pages)
    return {"parallel_read_safe": True}
