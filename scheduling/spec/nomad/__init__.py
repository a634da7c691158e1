"""Reads Nomad jobs. A job file and API JSON both become an `api.Job`, which job.py validates.

    from_hcl.py    (after hcl_structure.py has checked the file's blocks)
    from_json.py
       |
    api.py         the job in the shape of Nomad's API
       |
    job.py         the JobSpec, with rules from placement_rules.py and warnings about GPUs that
                   a task uses without asking from unasked_gpus.py

`gpuledger run` also needs the parts of a job that placement ignores. whole_hcl.py reads those
from a job file, and launching.py turns a task into the container to start.
"""
