"""PAGE FOLDER STEP...: follows a tutorial of the manual, in FOLDER. The steps are:

files   A block after a line that ends in "`NAME`:" is appended to the file NAME.
build   A `sh` block is run, and must succeed. It needs no GPU.
run     Each `$` command of a `console` block is run, and must print what follows it there.
"""

import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def normalised(output):
    """Addresses and the folder differ from run to run, and the page wraps long lines."""
    return " ".join(re.sub(r"0x[0-9a-f]+", "0x", output).replace(f"{folder}/", "").split())


def run(command, expected):
    done = subprocess.run(
        command, shell=True, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert normalised(done.stdout) == normalised(expected), f"{command} printed:\n{done.stdout}"
    status = 66 if "exit status is 66" in normalised(expected) else 0
    assert done.returncode == status, f"{command} exited with {done.returncode}"


page, folder, steps = Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3:]
folder.mkdir(parents=True, exist_ok=True)
blocks = BLOCK.findall(page.read_text())
assert any(language == "console" for _, language, _ in blocks), f"{page} runs nothing"
files = {}
for name, language, text in blocks:
    if name and "files" in steps:
        files[name] = files.get(name, "") + text
        (folder / name).write_text(files[name])
    elif language == "sh" and "build" in steps:
        subprocess.run(["bash", "-ec", text], cwd=folder, check=True)
    elif language == "console" and "run" in steps:
        for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
            run(command, expected)
print(f"{page.name}: {', '.join(steps)}")
