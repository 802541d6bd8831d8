"""NVIDIA's wheels are found wherever Python would find them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SIMULATED, run_script

import tenure

UNCHOSEN = {"CUDA_HOME": "", "CUDA_PATH": ""}
COMMAND = Path(tenure.__file__).parents[2] / "bin/tenure"
CUDA_13 = {
    "nvrtc": "nvidia/cu13/lib/libnvrtc.so.13",
    "nvvm": "nvidia/cu13/lib/libnvvm.so.4",
    "nvjitlink": "nvidia/cu13/lib/libnvJitLink.so.13",
}


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Puts a copy of one of this machine's compilers at a path. A link would be resolved."""
    copies = tmp_path_factory.mktemp("compilers")
    found = {compiler.name: compiler for compiler in tenure.compilers()}
    for name, compiler in found.items():
        assert compiler.problem == ""
        shutil.copy(compiler.path, copies / name)

    def install(name, file):
        file.parent.mkdir(parents=True, exist_ok=True)
        os.link(copies / name, file)
        if name == "nvrtc":
            for builtins in Path(found[name].path).parent.glob("libnvrtc-builtins.so*"):
                file.with_name(builtins.name).symlink_to(builtins)
        return str(file.resolve())

    yield install
    shutil.rmtree(copies)


def paths_found(folders):
    script = f"""
        import sys, tenure
        sys.path = {[str(folder) for folder in folders]}
        for compiler in tenure.compilers():
            print(compiler.name, compiler.path)
    """
    return dict(line.split(" ", 1) for line in run_script(script, **UNCHOSEN).splitlines())


def test_each_wheel_may_have_a_folder_of_its_own(install, tmp_path):
    wanted = {name: install(name, tmp_path / name / file) for name, file in CUDA_13.items()}
    assert paths_found(tmp_path / name for name in CUDA_13) == wanted


def test_an_overlay_hides_the_wheels_behind_it(install, tmp_path):
    overlay, base = tmp_path / "overlay", tmp_path / "site-packages"
    wanted = {name: install(name, base / file) for name, file in CUDA_13.items()}
    wanted["nvrtc"] = install("nvrtc", overlay / CUDA_13["nvrtc"])
    assert paths_found([overlay, base]) == wanted


def test_the_wheels_of_cuda_12_win_if_all_are_there_and_come_first(install, tmp_path):
    newer = install("nvrtc", tmp_path / "newer" / CUDA_13["nvrtc"])
    older = install("nvrtc", tmp_path / "older/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    for wheel in ("nvjitlink", "cuda_nvcc", "cuda_runtime", "cuda_cccl"):
        (tmp_path / "rest/nvidia" / wheel).mkdir(parents=True)
    for order, wanted in [
        ("older newer rest", older),
        ("newer older rest", newer),
        ("older newer", newer),
    ]:
        assert paths_found(tmp_path / name for name in order.split())["nvrtc"] == wanted


def test_a_compile_reads_the_headers_of_a_wheel_on_the_path(install, tmp_path):
    install("nvrtc", tmp_path / "nvrtc" / CUDA_13["nvrtc"])
    (headers := tmp_path / "runtime/nvidia/cu13/include").mkdir(parents=True)
    (headers / "cuda_fp16.h").write_text("#define VALUE 7321")
    script = f"""
        import os, sys, tenure
        os.chdir({str(tmp_path / "runtime")!r})
        sys.path[:0] = [None, "\\ud800", "missing", "../nvrtc", ""]
        source = "#include <cuda_fp16.h>\\n__global__ void store(int* to) {{ *to = VALUE; }}"
        print(bytes(tenure.compile(source, "sm_90", format="ptx")))
    """
    assert "7321" in run_script(script, **UNCHOSEN)


def test_the_command_of_a_wheel_finds_what_its_python_would(install, tmp_path):
    wanted = install("nvrtc", tmp_path / "wheels" / CUDA_13["nvrtc"])
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tenure").symlink_to(COMMAND)
    main = shutil.copy(Path(tenure.__file__).with_name("__main__.py"), tmp_path)
    start = f"import runpy, sys; sys.path.insert(0, 'wheels'); runpy.run_path({main!r})['main']()"
    done = subprocess.run(
        [sys.executable, "-c", start, "doctor"],
        # With no driver it has no GPU to try.
        env=os.environ | UNCHOSEN | {"TENURE_CUDA_DRIVER": str(tmp_path / "none")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert wanted in done.stdout, done.stderr


@pytest.mark.skipif(not SIMULATED, reason="needs the simulated NCCL")
def test_nccl_is_found_along_the_path_too(tmp_path):
    (folder := tmp_path / "nvidia/nccl/lib").mkdir(parents=True)
    wanted = shutil.copy(os.environ["TENURE_NCCL_LIBRARY"], folder / "libnccl.so.2")
    script = f"""
        import sys, tenure
        sys.path.insert(0, {str(tmp_path)!r})
        tenure.Communicator.create_id()
        print(open("/proc/self/maps").read())
    """
    assert str(wanted) in run_script(script, TENURE_NCCL_LIBRARY="")


@pytest.mark.skipif(not SIMULATED, reason="needs the simulated driver")
def test_a_driver_for_cuda_12_is_told_of_the_wheels_for_12(tmp_path):
    script = "import tenure; print(*(compiler.problem for compiler in tenure.compilers()))"
    problems = run_script(script, CUDA_HOME=str(tmp_path), SIMULATED_CUDA_VERSION="12040")
    for wheel in ("cuda-nvrtc", "cuda-nvcc", "nvjitlink"):
        assert f"pip install nvidia-{wheel}-cu12" in problems


@pytest.mark.parametrize("form", ["ptx", "ltoir"])
def test_code_that_is_newer_than_the_linker_names_the_wheels_to_install(form, tmp_path):
    code = bytearray(bytes(tenure.compile("__global__ void empty() {}", "sm_90", format=form)))
    if form == "ptx":
        code = code.replace(b".version ", b".version 9")
    else:
        code[7] += 9  # The minor version of the IR.
    (file := tmp_path / f"newer.{form}").write_bytes(code)
    version = next(each.version for each in tenure.compilers() if each.name == "nvjitlink")
    wheel = "nvidia-nvvm" if version >= 13000 else "nvidia-cuda-nvcc-cu12"
    with pytest.raises(tenure.CompileError) as refusal:
        tenure.link([file], "sm_90")
    assert f"pip install '{wheel}=={version // 1000}.{version % 1000 // 10}.*'" in str(
        refusal.value
    )
    assert "--upgrade nvidia-nvjitlink" in str(refusal.value)
