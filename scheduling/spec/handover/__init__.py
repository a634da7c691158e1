"""Decides what a Nomad is sent, when it runs a job that we place.

hcl_for_nomad.py  readies a job file for Nomad's own parser
prepared.py       the job's JSON as it is kept, and the spec that is derived from it
parts.py          reads the parts of that JSON that placement does not
fidelity.py       refuses what could not be handed over faithfully
guard.py          refuses what the mirror does not allow; driver_config.py reads a task's config
pinning.py        makes the job that is sent, from the kept job and our placements
versions.py       says which releases of Nomad honour a pin
differences.py    says where Nomad alone would read the job otherwise
"""
