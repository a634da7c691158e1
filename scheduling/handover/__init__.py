"""The ledger's side of the jobs that it places and a Nomad runs.

    outbox.py     what Nomad is to be sent, stored in the write that places or stops an allocation
    instances.py  what becomes of an instance, as Nomad places, runs and ends it
    status.py     how a handover stands, for pages and the API

`gpuledger/integrations/nomad/handover/` talks to Nomad.
"""
