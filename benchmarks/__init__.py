"""`python -m benchmarks`: gpuledger and a real Nomad, in turn, on one machine."""
