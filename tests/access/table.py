"""Who may use each route. A route that is not here fails test_walk.py.

A row is a request that succeeds for those it names, and must be refused to everyone else. Each
<word> in it is that attribute of tests/api/world.py's World.
"""

from typing import NamedTuple

# The teammate is a submitter in the job's team, and the outsider is one in another.
ADMINS = frozenset({"admin"})
OPERATORS = ADMINS | {"operator"}
TEAM = OPERATORS | {"teammate"}
SUBMITTERS = TEAM | {"outsider"}
READERS = SUBMITTERS | {"viewer"}
KNOWN = READERS | {"agent"}
ANYONE = KNOWN | {"anonymous"}
JOINERS = ADMINS | {"agent"}
NOBODY = frozenset()


class Row(NamedTuple):
    request: str
    allowed: frozenset
    body: object = ""
    status: int | tuple = 200

    @property
    def method(self):
        return self.request.split()[0]

    @property
    def url(self):
        return self.request.split()[1]

    def __str__(self):
        return self.request


_WHY = {"reason": "a test"}
_SHORT = {"name": "<name>", "gpus": 1}
_CARD = {"uuid": "GPU-00000000-0000-4000-8000-000000000001", "model": "L4"}
_WHERE = {"port": "<port>", "advertise": "<host>"}

_PERIOD = {"from": "<tomorrow>T09:00", "to": "<tomorrow>T10:00", "uuids": ["<gpu>"]}

# These take only a person's own credential. The walk's tokens are those of services.
FOR_PEOPLE = [
    Row("POST /sign-in-links", NOBODY, status=403),
    Row("POST /tokens", NOBODY, {"name": "laptop"}, 403),
]

# Under /api/v1.
API = [
    Row("GET /openapi.json", READERS),
    Row("GET /agent.pyz", KNOWN),
    Row("POST /agents/join", JOINERS, {"name": "<name>"}),
    Row("POST /agents/enrol", JOINERS, {"ticket": "<ticket>", "labels": {}, **_WHERE}),
    # Only a node's own ticket will do.
    Row("POST /agents/news", NOBODY),
    Row("POST /agents/check-in", NOBODY, {"certificate": "<certificate>", **_WHERE}),
    Row("POST /agents/work", NOBODY, {}),
    Row("GET /me", READERS),
    Row("GET /tokens", READERS),
    Row("DELETE /tokens/1", READERS, status=404),  # nobody sees another's token
    *FOR_PEOPLE,
    Row("GET /nodes", READERS),
    Row("POST /nodes", OPERATORS, {"nodes": [{"name": "new", "gpus": [_CARD]}]}),
    Row("GET /nodes/<agent>", READERS),
    Row("PATCH /nodes/<node>", OPERATORS, {"cpu_mhz": 9000}),
    Row("DELETE /nodes/<node>", OPERATORS),
    Row("POST /nodes/<name>/import", OPERATORS, "<new_listing>"),
    Row("POST /nodes/<agent>/poll", OPERATORS),
    Row("POST /nodes/<agent>/busy", SUBMITTERS, {"processes": [{"pid": 1, "gpu": "<polled_gpu>"}]}),
    Row("POST /nodes/<node>/cordon", OPERATORS, _WHY),
    Row("POST /nodes/<node>/uncordon", OPERATORS, _WHY),
    Row("POST /nodes/<agent>/revoke", OPERATORS, _WHY),
    Row("POST /nodes/<agent>/readmit", OPERATORS, _WHY),
    Row("POST /nodes/<agent>/maintenance", OPERATORS, {"minutes": 5}),
    Row("DELETE /nodes/<agent>/maintenance", OPERATORS),
    Row("POST /nodes/<agent>/watch", OPERATORS, {"override": "slurm"}),
    Row("POST /nodes/<agent>/vouch", ADMINS, {"allowed": True}),
    Row("GET /occupancy", READERS),
    Row("GET /gpus", READERS),
    Row("GET /gpus/<polled_gpu>", READERS),
    Row("PATCH /gpus/<gpu>", OPERATORS, {"notes": "noisy"}),
    Row("GET /gpus/<polled_gpu>/readings", READERS),
    Row("GET /gpus/<polled_gpu>/health", READERS),
    Row("POST /gpus/<gpu>/cordon", OPERATORS, _WHY),
    Row("POST /gpus/<gpu>/uncordon", OPERATORS, _WHY),
    Row("POST /gpus/<gpu>/accept", OPERATORS, _WHY),
    Row("POST /gpus/<gpu>/clear-fault", OPERATORS, _WHY),
    Row("POST /gpus/<gpu>/mark", OPERATORS, {"departure": "sent_away", **_WHY}),
    Row("POST /gpus/<gpu>/unmark", OPERATORS, _WHY),
    Row("GET /gpus/<polled_gpu>/vendor-report", READERS),
    Row("GET /gpus/<polled_gpu>/vendor-report.txt", READERS),
    Row("GET /software", READERS),
    Row("GET /software/nodes", READERS),
    Row("GET /software/nodes.csv", READERS),
    Row("GET /jobs", READERS),
    Row("POST /jobs", SUBMITTERS, _SHORT),
    Row("POST /jobs?team=<team>", TEAM, _SHORT),
    Row("POST /jobs/plan?node=<node>", READERS, _SHORT),
    Row("GET /jobs/<job>", READERS),
    Row("DELETE /jobs/<job>", TEAM),
    Row("POST /jobs/<job>/renew", TEAM),
    Row("POST /jobs/<job>/extend", TEAM, {"by": "1h"}),
    Row("GET /starting", READERS),
    Row("POST /starting/check", SUBMITTERS, _SHORT),
    # No node here starts jobs. tests/starting/ checks whose credentials may.
    Row("POST /starting/jobs", SUBMITTERS, {"job": '{"name": "x"}', "command": ["true"]}, 409),
    Row("GET /starting/jobs/<job>", TEAM),
    Row("GET /policy", READERS),
    Row("GET /bookings", READERS),
    Row("POST /bookings", SUBMITTERS, _PERIOD),
    Row("GET /bookings/<booking>", READERS),
    Row("DELETE /bookings/<booking>", TEAM),
    Row("GET /allocations", READERS),
    Row("GET /allocations/<allocation>", READERS),
    Row("GET /allocations/<allocation>/launch", TEAM),
    Row("POST /allocations/<allocation>/report", TEAM, "<listing>"),
    Row("POST /allocations/<allocation>/check", TEAM, "<listing>"),
    Row("POST /allocations/<allocation>/check?key=<key>", ANYONE, "<listing>"),
    Row("POST /allocations/<allocation>/check?key=<key>", ANYONE, "<new_listing>", 409),
    Row("POST /allocations/<allocation>/renew", TEAM),
    Row("POST /allocations/<allocation>/progress", TEAM, {"progress": 0.5}),
    Row("POST /allocations/<allocation>/finish", TEAM, {"exit_code": 0}),
    Row("POST /allocations/<run_allocation>/decline", TEAM),
    Row("POST /allocations/<allocation>/release", OPERATORS, _WHY),
    Row("GET /findings", READERS),
    Row("GET /findings/<mismatch>", READERS),
    Row("POST /findings/<mismatch>/acknowledge", OPERATORS, {"note": "seen"}),
    # No other scheduler runs this finding's allocation.
    Row("POST /findings/<mismatch>/stop", OPERATORS, _WHY, 409),
    Row("POST /findings/<mismatch>/restart", OPERATORS, _WHY, 409),
    Row("GET /scheduler-actions", READERS),
    Row("GET /scheduler-actions/1", READERS, status=404),  # no scheduler here is acted on
    Row("POST /findings/<unmanaged>/adopt", OPERATORS, {"name": "<name>"}),
    Row("GET /allow-list", READERS),
    Row("POST /allow-list", OPERATORS, {"field": "image", "pattern": "<name>"}),
    Row("DELETE /allow-list/<allowed>", OPERATORS),
    Row("GET /team-rules", READERS),
    Row("POST /team-rules", OPERATORS, {"field": "user", "pattern": "<name>", "team": "<team>"}),
    Row("DELETE /team-rules/<team_rule>", OPERATORS),
    Row("GET /mirrors", READERS),
    Row("POST /mirrors", ADMINS, {"name": "<name>-new", "url": "http://<web>"}),
    Row("GET /mirrors/<mirror>", READERS),
    Row("PATCH /mirrors/<mirror>", ADMINS, {"token": "secret"}),
    Row("DELETE /mirrors/<mirror>", ADMINS),
    Row("POST /mirrors/<mirror>/sync", OPERATORS),
    Row("GET /alert-routes", ADMINS),
    Row("POST /alert-routes", ADMINS, {"name": "<name>-new", "url": "json://<web>"}),
    Row("GET /alert-routes/<alert_route>", ADMINS),
    Row("PATCH /alert-routes/<alert_route>", ADMINS, {"severity": "critical"}),
    Row("DELETE /alert-routes/<alert_route>", ADMINS),
    Row("POST /alert-routes/<alert_route>/test", ADMINS),
    Row("GET /capacity", READERS),
    Row("GET /capacity/model.csv", READERS),
    Row("GET /events", READERS),
    Row("GET /audit/head", READERS),
    Row("GET /audit/signed-head", READERS),
    Row("GET /audit/key", READERS),
    Row("GET /jobs/<job>/receipt", READERS),
    *(
        Row(f"GET /export/{table}.{format}", READERS)
        for table in ("gpus", "allocations", "findings", "events", "usage")
        for format in ("csv", "jsonl")
    ),
]


def _button(name, target, allowed=OPERATORS, **fields):
    return Row(f"POST /actions/{name}", allowed, {"target": target, **_WHY, **fields}, 302)


_JOB_FORM = {"source": '{"name": "x"}'}

PAGES = [
    Row("GET /healthz", ANYONE),
    Row("GET /metrics", READERS),
    Row("GET /api/v1/", ANYONE, status=404),
    Row("GET /api/v1/nowhere", ANYONE, status=404),
    Row("GET /login", ANYONE),
    Row("GET /login/link", ANYONE, status=410),
    Row("GET /login/oidc", ANYONE, status=404),  # there is no provider here
    Row("GET /login/oidc/callback", ANYONE, status=404),
    Row("POST /logout", ANYONE, status=302),
    Row("GET /ping", READERS),
    Row("GET /password", READERS),
    Row("GET /account", READERS),
    Row("POST /account", READERS, {"do": "token", "name": "x", "role": "viewer", "expires": "1d"}),
    Row("GET /api/docs", READERS),
    Row("GET /", READERS),
    Row("GET /nodes", READERS),
    Row("GET /add-node", READERS),
    Row("POST /add-node", ADMINS, {"do": "token", "server": "http://localhost"}),
    Row("GET /nodes/<agent>", READERS),
    Row("GET /gpus", READERS),
    Row("GET /gpus/<held_gpu>", READERS),
    Row("GET /gpus/<held_gpu>/vendor-report.txt", READERS),
    Row("GET /software", READERS),
    Row("GET /jobs", READERS),
    Row("GET /jobs/submit", READERS),
    Row("POST /jobs/submit", SUBMITTERS, {"name": "x", "do": "submit"}, 302),
    Row("POST /jobs/submit?paste", READERS, _JOB_FORM),
    Row("POST /jobs/submit?paste", SUBMITTERS, {**_JOB_FORM, "do": "submit"}, 302),
    Row("GET /jobs/<job>", READERS),
    Row("GET /bookings", READERS),
    Row("POST /bookings", SUBMITTERS, {"ends_at": "<tomorrow>T10:00", "uuids": "<gpu>"}, 302),
    Row("GET /bookings/<booking>", READERS),
    Row("GET /allocations", READERS),
    Row("GET /allocations/<allocation>", READERS),
    Row("POST /allocations/<allocation>", TEAM, {"text": "<listing>"}, 302),
    Row("GET /findings", READERS),
    Row("GET /findings/<mismatch>", READERS),
    Row("GET /audit", READERS),
    Row("GET /audit/signed-head", READERS),
    Row("GET /jobs/<job>/receipt", READERS),
    Row("GET /jobs/<job>/receipt?format=json", READERS),
    Row("GET /usage", READERS),
    Row("GET /capacity", READERS),
    Row("GET /search?q=w", READERS),
    Row("GET /import", OPERATORS),
    Row("POST /import", OPERATORS, {"name": "<name>", "text": "<new_listing>"}, 302),
    Row("GET /actions/stop?target=<job>", SUBMITTERS),
    Row("GET /actions/release?target=<allocation>", OPERATORS),
    _button("stop", "<job>", TEAM),
    _button("extend", "<job>", TEAM, by="1h"),
    _button("cancel", "<booking>", TEAM),
    _button("vouch", "<agent>", ADMINS),
    _button("unvouch", "<agent>", ADMINS),
    _button("revise", "<job>", priority=1),
    _button("release", "<allocation>"),
    _button("acknowledge", "<mismatch>"),
    _button("acknowledge-all", "state=open", newest="<mismatch>"),
    _button("stop-allocation", "<mismatch>")._replace(status=409),  # no other scheduler runs it
    _button("restart-allocation", "<mismatch>")._replace(status=409),
    _button("adopt", "<unmanaged>"),
    _button("allow", "<unmanaged>", field="image"),
    _button("cordon", "<gpu>"),
    _button("uncordon", "<gpu>"),
    _button("accept", "<gpu>"),
    _button("clear-fault", "<gpu>"),
    _button("mark", "<gpu>", departure="sent_away"),
    _button("undo-mark", "<gpu>"),
    _button("cordon-node", "<node>"),
    _button("uncordon-node", "<node>"),
    _button("poll", "<agent>"),
    _button("maintenance", "<agent>", minutes=5),
    _button("extend-maintenance", "<agent>", minutes=5)._replace(status=409),  # it is not in any
    _button("end-maintenance", "<agent>"),
]


def _action(path, key, name, allowed):
    chosen = {"action": name, "_selected_action": key, "confirmed": "1", **_WHY}
    return Row(f"POST /admin/{path}/", allowed, chosen, (200, 302))


def _model(path, key, actions="", *, view=OPERATORS, add=NOBODY, edit=NOBODY):
    """Django's routes for one model. Whoever may view it may use `actions`. Nobody may delete."""
    root, row = f"/admin/{path}/", f"/admin/{path}/{key}/"
    return [
        Row(f"GET {root}", view),
        Row(f"GET {root}add/", add),
        Row(f"POST {root}add/", add, status=(200, 302)),
        Row(f"GET {row}change/", view),
        Row(f"POST {row}change/", edit, status=(200, 302)),
        Row(f"POST {row}delete/", NOBODY, {"post": "yes"}),
        Row(f"GET {row}", OPERATORS, status=302),  # these two only redirect
        Row(f"GET {row}history/", OPERATORS, status=302),
        *(_action(path, key, name, view) for name in actions.split()),
    ]


_ON_NODES = (
    "cordon uncordon start_maintenance extend_maintenance end_maintenance relabel poll_now "
    "revoke readmit retire"
)
ADMIN = [
    Row("GET /admin/", OPERATORS),
    Row("GET /admin/login/", OPERATORS, status=302),
    Row("POST /admin/logout/", ANYONE, status=302),
    Row("GET /admin/password_change/", OPERATORS, status=302),
    Row("GET /admin/password_change/done/", OPERATORS),
    Row("GET /admin/autocomplete/?app_label=accounts&model_name=x&field_name=x", NOBODY),
    Row("GET /admin/jsi18n/", OPERATORS),
    Row("GET /admin/r/0/0/", OPERATORS, status=404),
    Row("GET /admin/inventory/", OPERATORS),
    Row("GET /admin/no/where/at/all/", OPERATORS, status=404),
    *_model("accounts/team", "<team>", "set_quota rename", add=OPERATORS, edit=OPERATORS),
    _action("accounts/team", "<team>", "merge", ADMINS),
    *_model("accounts/user", "<user>", "deactivate unlink", view=ADMINS, add=ADMINS, edit=ADMINS),
    *_model("accounts/token", "<token>", "revoke", view=ADMINS, add=ADMINS),
    *_model("accounts/lockout", "<lock_out>", "lift", view=ADMINS),
    *_model("audit/event", "1"),
    *_model("inventory/node", "<agent>", _ON_NODES, add=OPERATORS, edit=OPERATORS),
    _action("inventory/node", "<agent>", "vouch", ADMINS),
    _action("inventory/node", "<agent>", "unvouch", ADMINS),
    *_model("inventory/gpu", "<gpu>", "cordon uncordon clear_fault mark undo_mark", edit=OPERATORS),
    *_model("inventory/gpugroup", "<group>"),
    *_model("scheduling/job", "<job>", "stop change_priority change_team extend", edit=OPERATORS),
    *_model("scheduling/booking", "<booking>", "cancel"),
    *_model("scheduling/policy", "1", view=ADMINS, edit=ADMINS),
    *_model("scheduling/allocation", "<allocation>", "force_release"),
    *_model("scheduling/finding", "<unmanaged>", "acknowledge adopt"),
    *_model("scheduling/allowrule", "<allowed>", "remove", add=OPERATORS),
    *_model("scheduling/teamrule", "<team_rule>", "remove", add=OPERATORS),
    *_model("usage/price", "<price>", "remove", add=OPERATORS),
    *_model("nomad/mirror", "<mirror>", "sync_now", add=ADMINS, edit=ADMINS),
    _action("nomad/mirror", "<mirror>", "remove", ADMINS),
    *_model(
        "alerts/route", "<alert_route>", "send_a_test remove", view=ADMINS, add=ADMINS, edit=ADMINS
    ),
    *_model("alerts/message", "<alert_message>"),
]
