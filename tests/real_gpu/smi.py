"""What NVIDIA's own tool says, to compare with."""

import subprocess


def smi(*arguments):
    return subprocess.check_output(["nvidia-smi", *arguments], text=True)


def query(*fields, of="gpu"):
    text = smi(f"--query-{of}={','.join(fields)}", "--format=csv,noheader,nounits")
    return [dict(zip(fields, line.split(", "), strict=True)) for line in text.splitlines()]
