"""OUT FILE...: gathers code examples into one source file, so that the build compiles them.

The extension of OUT chooses the examples: `.cpp` takes the fenced blocks marked `cpp`, `.cu` those
marked `cuda`, and `.c` those marked `c`. They come from Markdown pages and from `///` comments.

A block is a function's body. It is at namespace scope if `<!-- global -->` comes just before it, or
if its first line is `// At namespace scope.` A copy of a file, which check_quotes.py checks, is
left out.
"""

import re
import sys
from pathlib import Path

MODULE_HEADERS = """cuda.h dlpack/dlpack.h algorithm array chrono cstddef cstdint cstdio cstdlib
filesystem functional memory optional span string string_view utility vector"""

MODULE_GLOBALS = """
import tenure;
import tenure.plugin;
tenure::Device device;
tenure::Stream stream, side;
tenure::Kernel kernel;
tenure::Buffer buffer;
tenure::Tensor x, y;
int n;
std::string text;
DLManagedTensorVersioned* managed;
"""

CU_HEADERS = """cublas_v2.h cstdio stdexcept vector tenure/cu.hpp tenure/cu/memory_resource.hpp
thrust/sort.h thrust/system/cuda/execution_policy.h"""

CU_GLOBALS = """
namespace cu = tenure::cu;
cu::Device device;
cu::Stream stream, side;
cu::Buffer buffer;
cu::Tensor x, y;
float* p;
int n;
__global__ void scale(float*, float, int) {}
"""

LANGUAGES = {
    ".cpp": ("cpp", MODULE_HEADERS, MODULE_GLOBALS),
    ".cu": ("cuda", CU_HEADERS, CU_GLOBALS),
    ".c": ("c", "stdio.h stdlib.h tenure/tenure.h", ""),
}


def examples(file, language):
    """Yields the line, the code, and whether the code is at namespace scope."""
    text = file.read_text()
    if file.suffix != ".md":
        text = re.sub(r"(?m)^ */// ?", "", text)
    for block in re.finditer(rf"(?ms)^(<!-- [^\n]* -->\n)?```{language}\n(.*?)^```", text):
        is_global = block[1] == "<!-- global -->\n" or block[2].startswith("// At namespace scope.")
        if is_global or not block[1]:
            code = re.sub(r"(?m)^(import tenure|#include).*", "", block[2])
            # Two examples may each define a plugin's entry point, in namespaces of their own.
            code = re.sub(r'(?m)^extern "C" (?!__global__)', "", code)
            yield text.count("\n", 0, block.start(2)) + 1, code, is_global


def main(out, *files):
    language, headers, declarations = LANGUAGES[Path(out).suffix]
    parts = [f"#include <{header}>" for header in headers.split()] + [declarations]
    for number, file in enumerate(map(Path, files)):
        code = "\n".join(
            f'#line {line} "{file}"\n'
            + (body if is_global else f"void file_{number}_line_{line}(void) {{ {body}}}")
            for line, body, is_global in examples(file, language)
        )
        parts.append(code if language == "c" else f"namespace file{number} {{\n{code}\n}}")
    Path(out).write_text("\n".join(parts) + "\n")


main(*sys.argv[1:])
