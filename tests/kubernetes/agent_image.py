"""Builds the agent's image from its recipe, on a base that is made of this machine's Python."""

import re
import subprocess
import sys
import sysconfig
import tarfile
from importlib import metadata
from pathlib import Path

from tests.containers import podman
from tests.watching.sandbox import program

CHECKOUT = Path(__file__).parents[2]
IMAGE, BASE = "localhost/gpuledger-agent:test", "localhost/python:test"
UNNEEDED = re.compile(
    r"/(test|tests|site-packages|config-.*|idlelib|lib2to3|ensurepip|EXTERNALLY-MANAGED)$"
    r"|\.opt-|/(tkinter|_tkinter|_test|_sqlite3|_codecs_|pydoc_data|turtledemo)"
)


def build(folder):
    """Returns the path of the image, in the format of `docker save`."""
    base, archive = folder / "base.tar", folder / "agent.tar"
    with podman.rig(folder) as rig:
        _write_base(base)
        rig.podman("import", "--quiet", "--change=ENV PATH=/opt/bin", base, BASE)
        offline = ["--pull=never", "--network=none", "--layers=false", f"--from={BASE}"]
        recipe = CHECKOUT / "deploy/agent.Containerfile"
        rig.podman("build", *offline, f"--file={recipe}", f"--tag={IMAGE}", CHECKOUT)
        rig.podman("save", "--quiet", f"--output={archive}", IMAGE)
    return archive


def _write_base(path):
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    with tarfile.open(path, "w", dereference=True) as tar:
        tar.add(program("busybox"), "bin/sh")
        modules = [e for e in library.glob("lib-dynload/*.so") if not UNNEEDED.search(str(e))]
        for file in python, *_libraries_of(python, *modules):
            tar.add(file)
        tar.add(library, filter=lambda entry: None if UNNEEDED.search(entry.name) else entry)
        # With the package there already, pip needs no index.
        for package in map(metadata.distribution, ("pip", "nvidia-ml-py")):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                tar.add(package.locate_file(name), library / name)
        link = tarfile.TarInfo("opt/bin/python")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        tar.addfile(link)


def _libraries_of(*programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    found = set(re.findall(r"(/\S+) \(0x", listing))
    # The C library loads this one itself, when a thread ends.
    return found | {
        str(Path(each).with_name("libgcc_s.so.1")) for each in found if "/libc.so" in each
    }
