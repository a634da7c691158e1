"""The work of other schedulers: Nomad, Kubernetes and Slurm."""
