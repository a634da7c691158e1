"""What one poll's reading of 8 GPUs costs the agent, by how the node is being used.

With --real, it reads this machine's own cards instead, as they are being used now.
"""

import os
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.agent import cpu_seconds
from gpuledger_agent.nvidia.programs import find_programs
from gpuledger_agent.nvidia.reader import NvmlReader
from tests.nvml_stub import stub
from tests.nvml_stub.kernel import Kernel

READS = 100
USES = {"no card in use": "", "one card in use": "a", "all cards in use": "abcdefgh"}


def main():
    with TemporaryDirectory() as name:
        folder = Path(name)
        node = stub.copy_node("h100-x8-nvlink.ini", folder)
        os.environ |= stub.environment(stub.build(folder), node)
        os.environ["NVML_STUB_ROOT"] = str(folder / "root")
        with closing(Kernel(folder / "root", node)) as kernel:
            kernel.load()
            for use, labels in USES.items():
                print(f"{use}: {measure(kernel, labels)}")
    before, count = time.process_time(), len(list(Path("/proc").glob("[0-9]*")))
    for _ in range(READS):
        find_programs(Path("/"))
    each = (time.process_time() - before) / READS
    print(f"looking for NVIDIA's tools among {count} processes: {each * 1000:.1f} ms of CPU")


def measure(kernel, labels):
    work = kernel.start("python", labels=labels, computes=bool(labels))
    cost = time_reads(kernel.root, kernel.opened)
    kernel.end(work)
    return f"{cost}, {len(kernel.opened())} cards opened"


def time_reads(root, after_first=lambda: None):
    with closing(NvmlReader(30, root=root)) as reader:
        if error := reader.read().error:
            sys.exit(error)
        after_first()
        before = cpu_seconds(os.getpid())
        for _ in range(READS):
            reader.read()
        each = (cpu_seconds(os.getpid()) - before) / READS
    return f"{each * 1000:.0f} ms of CPU a poll"


if __name__ == "__main__":
    if "--real" in sys.argv:
        print(time_reads(Path("/")))
    else:
        main()
