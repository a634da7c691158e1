"""The mirror of a Nomad cluster, which checks the GPUs that Nomad hands out."""
