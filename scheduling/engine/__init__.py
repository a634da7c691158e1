"""The placement engine: a fleet and a job go in; a plan, or the reasons why not, come out.

It only proposes, so a preview is the same code as a placement. The ways in are
``fleet.Fleet``, ``planner.plan``, ``reserving.reserve``, ``reserving.claim_quota``,
``explain.explain`` and ``admission.check_admissible``.

    needs.py        Demand -> what one instance of each group needs
       |
    remains.py      which instances are neither live nor finished
       |
    feasible.py     the nodes that pass the rules and have room; orders.py joins the two
       |
    standings.py    rank: affinity and spread, instances of the group, topology, packing
       |
    cards/          choose the cards on one node, all blocks together
       |
    planner.py      the plan; reserving.py keeps room for what waits, and explain.py says why

filling.py runs rank and choice for one group, and attempt.py for a whole job. Both write to a
draft.py, never to the fleet. horizon.py bounds the work that one job may cause, and totals.py
rules a large job out without placing it. allowance.py lets a caller cut that work off, and
proposals.py checks a plan against a fleet that has changed since.

``snapshot/`` holds the indexes behind a Fleet. ``checker.py`` re-reads a plan without any of this.

Words:

    slot      A node's number. A set of nodes is an int with those bits set.
    position  A GPU's number on its node. A set of cards is an int with those bits set.
    kind      All that is true of a GPU but which one it is and where it sits.
    layout    The kind at each position of a node, and the wiring between them.
    view      The room on every node under one assumption: now, unreserved, once drained, idle
              or as installed.
    offer     The positions that may serve each device block, and how well.
    regret    The weight of the preferences that a choice goes against. Lower is better.

Nodes with the same layout and the same free positions are solved once. A node with a card that
the job singles out by UUID is always solved by itself. Slots never decide a tie; names do.
"""
