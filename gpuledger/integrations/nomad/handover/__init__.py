"""Having Nomad run the jobs that we place. All of it happens within the mirror's sync.

    outbox.py       finds the handovers that need a turn, and stores how each turn went
    turn.py         one turn of one handover: send it, follow it, take it out of Nomad
    departures.py   decides whether an instance must leave, and why
    registered.py   reads and writes one of our jobs in Nomad
    offers.py       tells the queue what Nomad's nodes have for these jobs
    mirror_edits.py follows changes to the mirror itself

A turn acts on what the ledger and Nomad show now, so one that is cut short is simply taken again.
"""
