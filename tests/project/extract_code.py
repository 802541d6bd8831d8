"""OUT PAGE...: gathers the manual's C++ blocks into one file, so that the build compiles them.

A block is a function's body, or is at namespace scope if `<!-- global -->` comes just before it.
"""

import re
import sys
from pathlib import Path

HEADERS = """cuda.h dlpack/dlpack.h algorithm array chrono cstddef cstdint cstdio cstdlib filesystem
functional memory optional span string string_view utility vector"""

GLOBALS = """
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

BLOCK = re.compile(r"^(<!-- global -->\n)?```cpp\n(.*?)^```", re.MULTILINE | re.DOTALL)


def main(out, *pages):
    parts = [f"#include <{header}>" for header in HEADERS.split()] + [GLOBALS]
    for number, page in enumerate(map(Path, pages)):
        prose = page.read_text()
        parts.append(f"namespace page{number} {{")
        for block in BLOCK.finditer(prose):
            line = prose.count("\n", 0, block.start(2)) + 1
            code = re.sub(r"(?m)^(import tenure|#include).*", "", block[2])
            code = f'#line {line} "{page.name}"\n{code}'
            parts.append(code if block[1] else f"void at_line_{line}() {{\n{code}}}")
        parts.append("}")
    Path(out).write_text("\n".join(parts) + "\n")


main(*sys.argv[1:])
