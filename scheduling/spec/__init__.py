"""Reads a job, in any of its forms, into one JobSpec. This package uses no Django and no I/O.

``reader.read_job`` is the way in. It cleans the text (text.py), parses it if it is JSON
(documents.py), and hands it to the reader of its form:

    nomad/        Nomad job files and API JSON; hcl/ evaluates the language of job files
    arvados.py    Arvados container requests
    short.py      gpuledger's own short form

Every reader returns the values of types.py, and puts its constraints through rules/, which also
says what a constraint means. limits.py bounds the size of a job, and units.py converts units.

``launching.read_launch`` reads an accepted job again, for what `gpuledger run` must start.
"""
