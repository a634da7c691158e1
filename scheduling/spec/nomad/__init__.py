"""Nomad jobs. HCL and API JSON both become an `api.Job`, which one validator reads."""
