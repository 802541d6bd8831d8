"""The package against the C++ API, and against its own stubs."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import tenure
from tenure import _tenure

STUBS = ast.parse(Path(tenure.__file__).with_name("_tenure.pyi").read_text())

# C++ names that Python spells differently: as a member, or as the keywords or strings of one.
SPELT = {
    "Advice": "advise",
    "BatchOptions": "Stream.batch",
    "Buffer": "MemoryResource.empty",
    "CaptureOptions": "Stream.capture",
    "CommunicatorOptions": "Communicator.join",
    "CompileOptions": "compile",
    "EnqueueOptions": "Stream.copy",
    "ErrorHandler": "set_error_handler",
    "EventOptions": "Device.create_event",
    "Expectation": "Tensor.expect",
    "ExportOptions": "Tensor.__dlpack__",
    "Format": "Code.format",
    "Header": "compile",
    "Hold": "LiveOwner.hold",
    "ImportOptions": "from_dlpack",
    "Language": "compile",
    "LaunchOptions": "Stream.launch",
    "Layout": "Tensor.strides",
    "MemoryOptions": "from_address",
    "NodeType": "Node.type",
    "PoolOptions": "Device.create_pool",
    "Reduction": "Communicator.all_reduce",
    "Signature": "Kernel.signature",
    "Source": "compile",
    "StreamOptions": "Device.create_stream",
    "Target": "compile",
    "TensorMapOptions": "TensorMap",
    "Unmanaged": "Argument",
    "batch": "Stream.batch",
    "capture": "Stream.capture",
    "prefetch": "Stream.prefetch",
    "to_dlpack": "Tensor.__dlpack__",
    "to_dot": "Snapshot.to_dot",
    "to_json": "Snapshot.to_json",
    "to_legacy_dlpack": "Tensor.__dlpack__",
    "to_text": "Snapshot.__str__",
    "version": "__version__",
}

LACKED = {
    "Owner Ref make_owner": "they are for deriving in C++; `own` takes any object",
    "Kind KindOptions Release OwnOptions MemoryRange": (
        "a Python object has one rule, after its last use; `from_address` tells of its memory"
    ),
    "Timeline TimelineOptions Fence Work Allocator AllocatorOptions": (
        "their overrides run under a stream's lock, where waiting for the GIL would deadlock"
    ),
    "Binder to_kernel_argument": "a struct is passed as bytes, with `retain=` for its pointers",
    "Arguments KernelArgument Parameter": "every argument list is made at run time",
    "Vocabulary": "its calls are the methods of Stream, GraphPosition and NodeChange",
    "DType DTypeOf dtype_of Place Space to_string": "dtypes and places are strings",
    "Dims Dim3 Strings max_rank": "they are tuples and lists",
    "to_c from_c": "they are for C++ that meets C",
    "unlimited": "it is None",
    "report_current_exception": "what a host call or a release raises is reported by itself",
    "stop_background_collection": "the package calls it as the interpreter exits",
    "report_leaks_at_exit": "it must precede the import; TENURE_LEAK_REPORT=1 does the same",
}


def find(path):
    found = tenure
    for name in path.split("."):
        found = getattr(found, name)
    return found


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(scope):
    """The last declaration of each name, which for overloads is the fullest."""
    names = {}
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names[node.name] = node
        elif isinstance(node, ast.AnnAssign):
            names[node.target.id] = node
    return names


def classes():
    for name, node in declared(STUBS).items():
        if isinstance(node, ast.ClassDef) and not name.startswith("_"):
            yield node, find(name)


def declarations():
    for name in sorted(public(declared(STUBS))):
        yield name, declared(STUBS)[name]
    for node, _ in classes():
        for name, member in declared(node).items():
            yield f"{node.name}.{name}", member


def shape_of(arguments):
    """What a caller relies on: the number of positions, the keywords, and what is optional."""
    positional = [None] * len(arguments.posonlyargs) + [each.arg for each in arguments.args]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return (
        [name for name in positional if name != "self"],
        len(arguments.defaults),
        arguments.vararg is not None,
        [(each.arg, default is not None) for each, default in keywords],
    )


def parameters_of(function):
    if hasattr(function, "__nb_signature__"):
        text = re.sub(r"\\=?\d+", "...", function.__nb_signature__[-1][0])
        text = re.sub(r"(\barg: [^,]*)\) ->", r"\1, /) ->", text)  # It has no name to pass it by.
    else:
        text = f"def f{inspect.signature(function)}".replace("self: tenure._tenure.Kernel", "self")
    return ast.parse(re.sub(r"\(self,( /,?)?", "(", text) + ": ...").body[0].args


def test_all_that_cpp_exports_is_bound_or_has_a_reason():
    listing = Path(__file__).parent / "../../../modules/tenure.cppm"
    if not listing.is_file():
        pytest.skip("needs the source tree")
    exported = set(re.findall(r"tenure::(\w+)", listing.read_text()))
    lacked = {name for names in LACKED for name in names.split()}
    assert exported - set(dir(tenure)) == lacked | set(SPELT)
    assert all(find(path) is not None for path in SPELT.values())


def test_the_stubs_and_the_module_have_the_same_names():
    assert public(declared(STUBS)) == public(vars(_tenure))
    for node, cls in classes():
        if issubclass(cls, SimpleNamespace | Exception):
            continue  # Their fields are those of their instances.
        members = set(declared(node))
        assert public(members) == public(vars(cls)), node.name
        assert members <= set(vars(cls)), node.name
        bases = [base.__name__ for base in cls.__bases__ if base is not object]
        assert [base.id for base in node.bases] == bases, node.name


def test_the_package_shows_nothing_internal():
    wrappers = {"Argument", "address_of", "as_is", "reads", "strided", "unmanaged", "writes"}
    assert public(dir(tenure)) == public(declared(STUBS)) | wrappers | {"cover"}


def test_the_stubs_and_the_module_have_the_same_parameters():
    compared = 0
    for path, node in declarations():
        dunder = node.name.startswith("__") if isinstance(node, ast.FunctionDef) else True
        if (dunder and not path.endswith("__init__")) or isinstance(find(path), property):
            continue
        bound = parameters_of(find(path))
        stub = ast.parse(
            re.sub(r"^self,( /,?)?", "", ast.unparse(node.args)).join(["def f(", "):0"])
        )
        expected = shape_of(stub.body[0].args)
        if bound.kwarg:  # It passes them on to those of `Stream.launch`.
            assert expected[3] == shape_of(parameters_of(tenure.Stream.launch))[3], path
            expected = (*expected[:3], [])
        assert shape_of(bound) == expected, path
        compared += 1
    assert compared > 100


def test_records_have_the_fields_of_their_stubs(gpu):
    kernel = tenure.compile('extern "C" __global__ void nothing() {}', gpu).kernel("nothing")
    samples = [gpu.properties, gpu.memory().statistics(), kernel.attributes()]
    samples += [tenure.plugins()[0], tenure.compilers()[0], tenure.core_dump_settings()]
    samples += [tenure.cache_options(), tenure.cache_statistics()]
    statistics = gpu.create_stream().batch_statistics()
    samples += [statistics, statistics.why_direct]
    samples += [tenure.export_memory(gpu.shareable_memory().empty(1, "uint8"))]
    assert {
        type(sample): {name: type(value).__name__ for name, value in vars(sample).items()}
        for sample in samples
    } == {
        cls: {name: ast.unparse(of.annotation).split("[")[0] for name, of in declared(node).items()}
        for node, cls in classes()
        if issubclass(cls, SimpleNamespace)
    }


def test_everything_has_a_docstring():
    def docstring(item):
        if hasattr(item, "__nb_signature__"):  # Its __doc__ would at least be its signature.
            return item.__nb_signature__[0][1]
        if isinstance(item, property) and item.__doc__ == item.fget.__doc__:
            return docstring(item.fget)
        return item.__doc__

    paths = [*public(vars(_tenure))]
    paths += [f"{node.name}.{name}" for node, cls in classes() for name in public(vars(cls))]
    assert [path for path in paths if not docstring(find(path))] == []
