"""The mirror of a Kubernetes cluster."""
