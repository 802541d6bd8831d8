"""ROOT NM OBJECT...: checks the layers of docs/design.md, in the sources and in the objects."""

import re
import subprocess
import sys
from pathlib import Path

BELOW = {"locks": set(), "core": {"locks"}}
BELOW |= {name: {"locks", "core"} for name in ("plugin", "tensor")}
BELOW["inspection"] = {"locks", "core", "plugin"}
BELOW["device"] = set(BELOW)
BELOW |= {
    name: {"device", *BELOW["device"]} for name in ("dlpack", "graph", "compile", "communication")
}
BELOW["c"] = set(BELOW)
# The folders of tenure.device, lowest first. Each uses only those before it.
DEVICE_LAYERS = ["command", "code", "order", "backend", "memory", "api"]
# The folders of these modules. A file may include only the headers of its own or a lower layer.
PARTS = {"core": {"lifetime", "timeline", "collector"}, "device": set(DEVICE_LAYERS)}
NVIDIA = re.compile(r"cuda|nccl|nvrtc|nvvm|nvJitLink")


def layer_of(path):
    """The position in DEVICE_LAYERS of a file, given as a tuple of its parts, or None."""
    for index, layer in enumerate(DEVICE_LAYERS):
        if path[-3:-1] == ("device", layer):
            return index
    return None


def is_below(lower, upper):
    layers = layer_of(lower), layer_of(upper)
    return None not in layers and layers[0] < layers[1]


def upward_uses(offered, wanted):
    """Each argument maps a file to names: what the file defines, and what it uses."""
    homes = {name: path for path, names in offered.items() for name in names}
    for path, names in wanted.items():
        for name in names - offered[path]:
            if name in homes and is_below(path.parts, homes[name].parts):
                yield f"{path}: uses {name}, of the higher layer {homes[name].parent.name}"


def upward_imports(files):
    def partitions(keyword):
        pattern = rf"(?m)^(?:export )?{keyword}(:[\w.]+);"
        return {path: set(re.findall(pattern, path.read_text())) for path in files}

    return upward_uses(partitions("module tenure.device"), partitions("import "))


def upward_calls(nm, objects):
    """An implementation unit sees all of its module, so only its symbols show what it uses."""
    defined, undefined = {}, {}
    for path in objects:
        listing = subprocess.check_output([nm, "--demangle", path], text=True)
        defined[path] = set(re.findall(r"(?m) [TDB] (.*)", listing))
        undefined[path] = set(re.findall(r"(?m) U (.*)", listing))
    assert any(defined.values()) and any(undefined.values())
    return upward_uses(defined, undefined)


def faults(path, source):
    """What is wrong with the file at `path`, a tuple of its parts below the root."""
    includes = re.findall(r'(?m)^#include [<"](.*)[>"]', source)
    imports = re.findall(r"(?m)^(?:export )?import ([\w.]+);", source)
    folder, part = path[:2]
    for_nvcc = path[:3] == ("modules", "c", "include")
    if folder == "modules" and part in PARTS and len(path) > 3 and path[2] not in PARTS[part]:
        yield f"{path[2]} is not a part of tenure.{part}"
    if folder == "modules" and part == "support" and imports:
        yield "helpers import no module"
    for header in includes:
        top, _, rest = header.partition("/")
        if folder == "modules" and ((NVIDIA.match(header) and not for_nvcc) or top == "plugins"):
            yield f"only plugins include {header}"
        private = folder == top == "modules" and not rest.startswith("support/")
        included = tuple(header.split("/"))
        if private and included[:-1] != path[:-1] and not is_below(included, path):
            yield f"{header} is another part's"
        if folder == "modules" and path[-1].endswith(".cppm") and "export module" in source:
            if top in ("boost", "fmt", "modules", "nlohmann", "dlpack"):
                yield f"users would need {header}"
        elif folder == "plugins" and top == "plugins":
            if not rest.startswith((f"{part}/", "cuda/driver/", "toolkit/")):
                yield f"{header} is another plugin's"
        elif folder == "apps" and top in ("modules", "plugins") and not rest.startswith("support/"):
            yield f"{header} is not public"
    for module in imports:
        if folder == "modules" and part in BELOW:
            if module.removeprefix("tenure.") not in BELOW[part]:
                yield f"{module} is not below tenure.{part}"
        elif folder == "apps" and module.startswith("tenure_cuda"):
            yield f"{module} is not public"
        elif folder == "plugins" and module == "tenure_cuda.backend" and part != "cuda":
            yield f"{module} is another plugin's"


def main(root, nm, objects):
    low, high = Path("device/command/a.cpp"), Path("device/api/b.cpp")
    assert list(upward_uses({low: set(), high: {"f"}}, {low: {"f"}}))
    assert not list(upward_uses({low: {"f"}, high: set()}, {high: {"f"}}))
    assert list(faults(("modules", "core", "a.cpp"), "#include <cuda.h>\n"))
    assert list(faults(("modules", "core", "a.cpp"), "import tenure.device;\n"))
    assert list(faults(("plugins", "graph", "a.cpp"), '#include "plugins/cuda/a.hpp"\n'))
    assert list(faults(("modules", "core", "misc", "a.cpp"), ""))
    header = '#include "modules/core/collector/a.hpp"\n'
    assert list(faults(("modules", "core", "timeline", "a.cpp"), header))
    assert not list(faults(("modules", "core", "collector", "a.cpp"), header))
    for module, parts in PARTS.items():
        assert all((root / "modules" / module / part).is_dir() for part in parts)
    files = [
        path
        for folder in ("apps", "modules", "plugins")
        for path in (root / folder).rglob("*.[ch]pp*")
    ]
    assert files
    found = [
        f"{path}: {fault}"
        for path in files
        for fault in faults(path.relative_to(root).parts, path.read_text())
    ]
    found += upward_imports([path for path in files if layer_of(path.parts) is not None])
    found += upward_calls(nm, [path for path in objects if layer_of(path.parts) is not None])
    sys.exit("\n".join(found) or 0)


main(Path(sys.argv[1]), sys.argv[2], [Path(each) for each in sys.argv[3:]])
