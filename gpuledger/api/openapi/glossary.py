"""What each parameter and each status means. A name means the same on every route."""

_TIME = "An ISO 8601 date or time, such as `2027-01-31T09:30:00Z`. With no offset it is in UTC"

PARAMETERS = {
    "actor": "Who did it, such as `user:NAME` or `token:NAME`, or a part of that name",
    "after": "Where the page starts. Follow `next` rather than set it.",
    "allocation": "An allocation's id",
    "at": f"As things stood at this time. {_TIME}.",
    "avoid": "GPUs to take only if no others are free: their UUIDs, with commas between",
    "booking": "A booking's id. The job is placed on that booking's GPUs.",
    "by": "For `usage`: split each team's row by any of `user`, `model` and `day`",
    "component": "Apply `version`, `not_yet_on` and `standing` only to this software",
    "counted_as": "Only those that the home page counts in this column",
    "datacenter": "Only those in this datacenter",
    "days": "A period of this many days, which ends at `to` or with today. The default is 7.",
    "departure": "Only cards that an operator has marked so",
    "ended_since": f"Only those that are live, or that ended at this time or later. {_TIME}.",
    "format": "CSV or JSON Lines",
    "free": "Only GPUs that are free and not booked now",
    "finding": "A finding's id",
    "force": "Remove it even if what it handed over or took out of service stays so",
    "from": f"The start of the range, which includes it. {_TIME}, or in `tz` where that is taken.",
    "gpu": "Any text with GPUs' UUIDs or serial numbers",
    "gpu_memory": "Ask for a share of one GPU with this much of its memory, such as `10GiB`",
    "id": "Its id",
    "job": "A job's id",
    "kind": "Only those of this kind",
    "launch": "Refuse the job unless `gpuledger run` can start it",
    "legend": "Only those under an entry of the map's legend, such as `utilisation: idle`",
    "limit": "The most rows in one page",
    "live": "Only those that have not ended if true, only those that have if false",
    "mine": "Only the caller's own if true, only other people's if false",
    "model": "Only this model, by its whole name",
    "model_has": "Only models whose names have all of these words, such as `A100`",
    "models": "Only models that have no row of their own on the home page",
    "name": "Its name",
    "node": "Only this node, by name",
    "not_yet_on": "Only those that are not known to have this version or a later one",
    "nvlink": "NVLink must join every two GPUs of each request for several, or else the job waits",
    "open": "Only open ones if true, only closed ones if false",
    "period": "A calendar period in `tz`. Weeks begin on Monday.",
    "part_number": "Only cards with this part number, or with none if it is `unknown`",
    "poll": "Poll the allocation's node first",
    "pool": "Only those in this node pool",
    "preemptible": "The job may be stopped for one with a better claim, and then waits again",
    "q": "Text to search for, as in the search box of the list's page",
    "reason": "Why, for the audit trail",
    "replace": "First stop a live job that has this name and other content",
    "run": "A random key of 16 to 64 letters and digits. The job is new, and held under a lease.",
    "severity": "Only those of this severity",
    "shown_as": "Only those whose first status, the one that pages show, is this",
    "since": "The same as `from`, under the name that the page has for it",
    "source": "Only those that came to be known in this way",
    "standing": "Only versions that compare so with their peers'. `differs` is older or newer.",
    "start": "Have the nodes' agents start it, under its owner's Unix account",
    "start_within": "How long it may wait to start, such as `30m`",
    "state": "Only those in this state",
    "status": "Every GPU to which this status applies. `counted` is all that are capacity.",
    "subject": "Only those whose kind starts with this",
    "table": "Which table of the report",
    "task": "Which task's container this is, if the allocation has several",
    "team": "A team's name",
    "time_limit": "How long it may run, such as `12h`",
    "to": f"The end of the range, which excludes it. {_TIME}, or in `tz` where that is taken.",
    "tz": "A time zone, such as `Europe/Berlin`",
    "unix_user": "Who runs it, as the client says. It grants nothing.",
    "until": "The same as `to`, under the name that the page has for it",
    "user": "Only this person's, by name",
    "uuid": "A GPU's UUID, in any letter case",
    "var": "`NAME=VALUE`, for a variable of an HCL job",
    "verdict": "Only those that have this verdict now",
    "version": "Only those that are known to have this version",
    "via": "The mirror whose Nomad is to run the job, on the GPUs that are chosen here",
}

STATUSES = {
    200: "Done",
    401: "The token is missing, unknown, expired or revoked",
    403: "The caller's role or team may not do this",
    404: "Something that the request names does not exist",
    409: "It conflicts with how things stand",
    410: "The ticket is of no more use",
    422: "A parameter or the body is wrong",
    429: "Too many are under way. Try again.",
    503: "The server, its database or a mirror cannot take it now. A write may have been applied.",
}

SECURITY_SCHEMES = {
    "token": {
        "type": "http",
        "scheme": "bearer",
        "description": "From `gpuledger token create NAME --role ROLE`",
    },
    "ticket": {
        "type": "http",
        "scheme": "bearer",
        "description": "The ticket that a node got when it joined",
    },
    "key": {
        "type": "apiKey",
        "in": "query",
        "name": "key",
        "description": "An allocation's own key, from `GPULEDGER_REPORT_URL`",
    },
}

INTRODUCTION = """\
A job gets exactly the GPUs it asked for, and anyone can see the proof.

A body is read raw, as UTF-8, whatever its `Content-Type`. A signed-in browser may use any `GET`;
other requests need a token. A parameter that a route does not list is refused.

The roles `viewer`, `submitter`, `operator` and `admin` each include
those before them, and `admin` includes `agent`. A submitter acts on its own jobs, and on those of
its team that no person owns.
"""
