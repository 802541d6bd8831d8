"""Prints the stubs of tenure._tenure, which nanobind's stubgen reads from the built module."""

import ast
import re
import subprocess
from importlib import import_module
from pathlib import Path

from nanobind.stubgen import StubGen, load_pattern_file

HEADER = "# Written by `./dev stubs`. To change it, edit the bindings or apps/python/stubs.\n"

# The bindings convert many arguments themselves, so stubgen sees only `object` or `str`. Each key
# must match the end of "Class.function.parameter", where a result is the parameter "return". The
# first match counts. `| None` is added wherever the binding takes None.
TYPES = {
    r"Tensor\.__getitem__\.key": "_Index | tuple[_Index, ...]",
    r"Tensor\.\w+\.args": "_Dims",
    r"Tensor\.(shape|strides)\.return": "tuple[int, ...]",
    r"(__dlpack_device__|__cuda_stream__|full_occupancy)\.return": "tuple[int, int]",
    r"__dlpack__\.(max_version|dl_device)": "tuple[int, int]",
    r"__dlpack__\.return": "CapsuleType",
    r"__array__\.copy": "bool",
    r"__array__\.return": "Any",
    r"(expect|Capture\.__enter__)\.return": "Self",
    r"expect\.place": "Device | str",
    r"Device\.properties\.return": "DeviceProperties",
    r"MemoryResource\.statistics\.return": "MemoryStatistics",
    r"Kernel\.attributes\.return": "KernelAttributes",
    r"batch_statistics\.return": "BatchStatistics",
    r"\.cache_options\.return": "CacheOptions",
    r"cache_statistics\.return": "CacheStatistics",
    r"\.core_dump_settings\.return": "CoreDumpSettings",
    r"export_memory\.return": "ExportedMemory",
    r"compilers\.return": "list[CompilerInfo]",
    r"plugins\.return": "list[PluginInfo]",
    r"set_error_handler\.(handler|return)": "_Handler | None",
    r"Code\.format\.return": "Literal['cubin', 'ptx', 'ltoir', 'fatbin', 'object', 'archive']",
    r"compile\.format": "Literal['cubin', 'ptx', 'ltoir']",
    r"link\.format": "Literal['cubin', 'ptx']",
    r"compile\.language": "Literal['cuda', 'nvvm', 'ptx']",
    r"compile\.defines": "Sequence[str] | Mapping[str, object]",
    r"compile\.include_paths": "Sequence[_Path]",
    r"link\.inputs": "Iterable[Code | PathLike[str] | PathLike[bytes]]",
    r"(compile\.source|load\.image)": "_Contents",
    r"from_bytes\.image": "str | Buffer",
    r"Node\.type\.return": "_NodeType",
    r"after\.nodes": "Node",
    r"LiveOwner\.hold\.return": "Literal['plugin', 'handle', 'work', 'release']",
    r"Snapshot\.__init__\.owners": "Iterable[LiveOwner]",
    r"Snapshot\.__iter__\.return": "Iterator[LiveOwner]",
    r"Group\.__init__\.members": "Iterable[object]",
    r"join\.id": "Buffer",
    r"current_stream\.tensor": "_Producer",
    r"wait_until_\w+\.handle": "Tensor | Handle",
    r"set_argument\.value": "_Argument",
    r"download\.return": "Any",
    r"item\.return": "Any",
    r"upload\.values": "object",
    r"fill\.value": "_Value",
    r"call\.function": "Callable[[], object]",
    r"(prefetch\.to|\.place)": "_Place",
    r"\.advice": "_Advice",
    r"\.reduction": "_Reduction",
    r"\.uses": "_Use",
    r"\.(retain|objects)": "_Retained",
    r"\.(shape|strides|box|steps)": "_Dims",
    r"\.dtype": "_DType",
    r"\.device": "_Device",
    r"\.target": "_Target",
    r"\.(path|name_or_path|filename|file|folder|pipe)": "_Path",
    r"\.(tensor|to|source|whole|part)": "_Memory",
    r"\.return": "Tensor",
}
# The keys that name no function replace only these, and so leave alone what nanobind does know.
VAGUE = {"object", "object | None", "", "str"}


def refined(path: str, annotation: ast.expr | None) -> ast.expr | None:
    given = ast.unparse(annotation) if annotation else ""
    for key, wanted in TYPES.items():
        is_general = key.startswith(r"\.") and key.count(r"\.") == 1
        known = given not in VAGUE or (given == "str" and path.endswith(".return"))
        if re.search(key + "$", path) and not (is_general and known):
            takes_none = given.endswith("| None") and not wanted.endswith("None")
            return ast.parse(wanted + (" | None" if takes_none else ""), mode="eval").body
    return annotation


def refine(scope: ast.Module | ast.ClassDef, prefix: str) -> None:
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            # As a SimpleNamespace a record would seem to have every field.
            node.bases = [base for base in node.bases if "Namespace" not in ast.unparse(base)]
            refine(node, f".{node.name}")
        elif isinstance(node, ast.FunctionDef) and not node.type_params:
            path = f"{prefix}.{node.name}"
            for each in ast.walk(node.args):
                if isinstance(each, ast.arg):
                    each.annotation = refined(f"{path}.{each.arg}", each.annotation)
            node.returns = refined(f"{path}.return", node.returns)


def main() -> None:
    module = import_module("tenure._tenure")
    for value in vars(module).values():
        if isinstance(value, type):  # Some name the package as their home, for error messages.
            value.__module__ = module.__name__
    here = Path(__file__).parent
    generator = StubGen(module, patterns=load_pattern_file(str(here / "patterns.txt")))
    generator.put(module)
    tree = ast.parse(generator.get())
    refine(tree, "")
    text = HEADER + ast.unparse(tree)
    name = f"--stdin-filename={here.parent / 'tenure/_tenure.pyi'}"
    for tool in (["check", "--fix-only", "--quiet"], ["format"]):
        text = subprocess.check_output(["ruff", *tool, name], input=text, text=True)
    print(text, end="")


main()
