"""Runs a command on a real CUDA build of torch with no GPU: `run.py 2.11.0 pytest ...`. See README.md."""

import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rondel-cuda-stubs")
HEADERS = {
    "12": ["nvidia-cuda-runtime-cu12==12.8.*", "nvidia-cuda-nvcc-cu12==12.8.*"],
    "13": ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*"],
}
# Functions whose signatures differ between versions of CUDA. Any other that driver.cpp lacks does nothing.
ALIASES = {
    "cudaGetDriverEntryPoint": "stub_entry_point",
    "cudaGraphInstantiate": "cudaGraphInstantiateWithFlags",
    "cudaStreamGetCaptureInfo": "stub_capture_info",
    "cudaStreamGetCaptureInfo_v2": "stub_capture_info",
}


def output(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def pip(target, *packages):
    output(sys.executable, "-m", "pip", "install", "--no-compile", "--no-deps", "--target", target, *packages)


def fetch(version, home):
    """torch without NVIDIA's libraries, and CUDA's headers."""
    pip(home, f"torch=={version}")
    stubs = home / "stubs"
    with open(home / "torch/__init__.py", "a") as start:
        start.write(f"ctypes.CDLL({str(stubs / 'kernels.so')!r}).install()\nbackends.cudnn.enabled = False\n")
    major = re.search(r"^cuda\b.*'(\d+)", (home / "torch/version.py").read_text(), re.MULTILINE)[1]
    pip(stubs / "headers", *HEADERS[major])


def build_driver(torch, stubs, compiler):
    """One library under all the names that torch links to, with every symbol that torch needs of them."""
    libraries = [*torch.glob("lib/*.so")]
    names = {*re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", output("readelf", "-d", *libraries))}
    wanted = defaultdict(set)
    for symbol in output("nm", "-Duj", *libraries).split():
        name, _, version = symbol.partition("@")
        if version in {*names, "NVSHMEM"} or (not version and re.match("_*(cu|nccl|nv)", name)):
            wanted[version].add(name)
    output(*compiler, "-O1", "-c", HERE / "driver.cpp", "-o", own := stubs / "driver.o")
    absent = set().union(*wanted.values()) - {*output("nm", "-j", "--defined-only", own).split()}
    jumps = [f".globl {name}\n{name}: jmp {ALIASES.get(name, 'stub_success')}@PLT\n" for name in absent]
    (rest := stubs / "rest.s").write_text("".join(jumps))
    nodes = [f"{version} {{ {'; '.join(wanted[version])}; }};\n" for version in wanted if version]
    (script := stubs / "versions").write_text("".join(nodes))
    flags = f"-Wl,-z,noexecstack,--version-script={script}"
    output(*compiler, "-shared", own, rest, flags, "-o", stubs / "driver.so")
    for name in names:
        (stubs / name).unlink(missing_ok=True)
        (stubs / name).symlink_to("driver.so")


def build(home):
    torch, stubs = home / "torch", home / "stubs"
    compiler = ["g++", "-std=c++20", "-fPIC", *[f"-I{each}" for each in stubs.glob("headers/*/*/include")]]

    def is_stale(name):
        built = stubs / f"{name}.so"
        return not built.exists() or built.stat().st_mtime < (HERE / f"{name}.cpp").stat().st_mtime

    if is_stale("driver"):
        build_driver(torch, stubs, compiler)
    if is_stale("kernels"):
        linked = [f"-L{torch}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu", stubs / "libcuda.so.1"]
        source = ["-isystem", torch / "include", HERE / "kernels.cpp"]
        output(*compiler, "-shared", *source, *linked, "-o", stubs / "kernels.so")


def main(version, *command):
    home = CACHE / f"{version}-{sys.implementation.cache_tag}"
    if not (home / "stubs/headers").exists():
        fetch(version, home)
    build(home)
    with tempfile.TemporaryDirectory() as folder:  # for NCCL's messages
        env = {"PYTHONPATH": f"{home}:{HERE.parent}", "LD_LIBRARY_PATH": f"{home}/stubs", "TMPDIR": folder}
        env["CUDA_STUBS"] = f"{home}/stubs/driver.so"
        return subprocess.run(command, env=os.environ | env).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
