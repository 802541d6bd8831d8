"""Sphinx's settings for the site. `./dev docs` builds it into build/docs/html."""

import re
import sys
from pathlib import Path

here = Path(__file__).resolve().parent
root = here.parents[1]
sys.path.insert(0, str(here))

project = "Tenure"
header = (root / "modules/c/include/tenure/tenure.h").read_text()
release = ".".join(re.findall(r"#define TENURE_VERSION_\w+ (\d+)", header))
extensions = [
    "myst_parser",
    "breathe",
    "autoapi.extension",
    "sphinx.ext.napoleon",
    "links",
    "reference",
]
exclude_patterns = ["site"]
default_role = "code"
myst_heading_anchors = 3

breathe_projects = {"tenure": str(root / "build/docs/doxygen/xml")}
breathe_default_project = "tenure"
breathe_show_include = False
cpp_maximum_signature_line_length = 110

autoapi_dirs = [root / "apps/python/tenure"]
autoapi_file_patterns = ["*.pyi", "*.py"]
autoapi_root = "reference/python"
autoapi_options = [
    "members",
    "undoc-members",
    "imported-members",
    "show-inheritance",
    "show-module-summary",
]
autoapi_add_toctree_entry = False
autoapi_member_order = "groupwise"
autoapi_own_page_level = "class"
autoapi_python_class_content = "both"
python_maximum_signature_line_length = 110

html_theme = "furo"
html_title = f"Tenure {release}"
# Small enough for lines of 100 columns.
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}
toc_object_entries_show_parents = "hide"
html_show_copyright = False
html_show_sourcelink = False
