"""`gpuledger stop JOB...`."""

from __future__ import annotations

from gpuledger_agent.client import console
from gpuledger_agent.client.exit_status import YES
from gpuledger_agent.client.jobs import id_to_change
from gpuledger_agent.client.server import configured_server, path_of


def main(arguments: list[str]) -> int:
    parser = console.parser_for("stop", "Stop jobs, and the work that gpuledger started for them.")
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="its id, or the name of your own")
    parser.add_argument("--reason", help="for the audit trail")
    options = parser.parse_args(arguments)
    server = configured_server()
    for id in [id_to_change(server, text) for text in options.jobs]:
        job = server.call("DELETE", path_of("jobs", id), reason=options.reason)
        if options.json:
            console.show_json(job)
            continue
        console.show(f"Job {job['name']} ({job['id']}): {job['state']}")
        if any(not each["ended_at"] for each in job["allocations"]):
            witness = "Nomad" if job.get("via") else "a poll"
            console.show(f"Its GPUs stay held until {witness} shows that its work has gone.")
            console.show_warnings(job)
    return YES
