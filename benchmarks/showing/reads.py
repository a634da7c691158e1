"""Every GET that is timed, with what its reply must hold, as the database has it."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from django.contrib import admin
from django.urls import reverse

from audit.admin import NEWEST
from audit.models import Event
from benchmarks.showing.checks import admin_table, counted, entries, items, lines, samples, saying
from benchmarks.showing.work import TEAMS
from gpuledger_common import ledger_time
from inventory.models import Gpu, Node, ReadingSpan
from inventory.models.telemetry import COARSE
from scheduling.models import Allocation, Booking, Finding, Holding, Job
from scheduling.models.acting import SchedulerAction
from scheduling.models.policy import Policy

# In milliseconds, by the number of nodes.
PAGE, HOME = {1000: 35}, {1000: 100, 10_000: 300}
THOUSAND_GPUS, ALL_GPUS = {1000: 20, 10_000: 20}, {1000: 150}
A_YEAR = {1000: 300, 10_000: 300}
NOWHERE = "zzz"  # a search that must read everything


class Read(NamedTuple):
    path: str
    is_right: Callable[[bytes], bool]
    goals: dict[int, int] | None = None


class Reads:
    def __init__(self):
        self.live = Allocation.objects.filter(ended_at=None)
        self.queue, self.open = (
            Job.objects.filter(in_queue=True),
            Finding.objects.filter(closed_at=None),
        )
        with_history = ReadingSpan.objects.filter(step=COARSE.step).values("node")
        self.allocation = self.live.filter(node__in=with_history).earliest("number")
        self.node, self.gpu = self.allocation.node_id, self.allocation.uuids[0]
        self.job, self.waiting = self.allocation.job, self.queue.earliest("number")
        self.finding = self.open.first() or Finding.objects.first()
        self.booking = Booking.objects.earliest("number")
        self.then = (ledger_time.now() - timedelta(days=100)).date()

    def sections(self):
        return {
            "Pages": [*self.queue_pages(), *self._lists(), *self._details(), *self._forms()],
            "Admin": list(self._admin()),
            "API": [*self._api_lists(), *self._api_details()],
            "Exports": list(self._exports()),
        }

    def queue_pages(self):
        yield Read("/", saying("waiting-", "Tesla T4"), HOME)
        yield Read("/jobs", counted(Job.objects.count()), PAGE)
        yield Read("/jobs?state=in+the+queue", counted(self.queue.count()), PAGE)
        yield Read(f"/jobs/{self.waiting.id}", saying(self.waiting.name), PAGE)

    def _lists(self):
        for colour in ("team", "utilisation", "model"):
            yield Read(f"/?colour={colour}", saying("Tesla T4"), HOME)
        gpus, jobs, allocations, team = Gpu.objects, Job.objects, Allocation.objects, TEAMS[3]
        held = Holding.objects.filter(live=True)
        free = gpus.filter(mig_enabled=False).exclude(pk__in=held.values("gpu"))
        for path, rows in {
            "/nodes": Node.objects,
            "/nodes?state=ready": Node.objects,
            "/nodes?sort=-gpus": Node.objects,
            "/gpus": gpus,
            "/gpus?status=free": free,
            "/gpus?sort=status": gpus,
            "/gpus?sort=held-by": gpus,
            "/gpus?q=ab1": gpus.filter(uuid__contains="ab1"),
            f"/gpus?team={team}": held.filter(allocation__job__team=team),
            "/jobs?state=failed": jobs.filter(state="failed"),
            f"/jobs?team={team}": jobs.filter(team=team),
            f"/jobs?q={self.job.name}": jobs.filter(name=self.job.name),
            "/allocations": allocations,
            "/allocations?sort=team": allocations,
            "/allocations?state=live": self.live,
            "/allocations?verdict=drift": allocations.filter(verdict="drift"),
            f"/allocations?team={team}": allocations.filter(job__team=team),
            f"/allocations?q={self.job.name}": allocations.filter(job=self.job),
            "/findings": self.open,
            "/findings?state=closed": Finding.objects.exclude(closed_at=None),
        }.items():
            yield Read(path, counted(rows.count()), PAGE)
        for path, events in {
            "/audit": Event.objects,
            f"/audit?node={self.node}": Event.objects.filter(node=self.node),
            f"/audit?gpu={self.gpu}": Event.objects.filter(gpus__contains=self.gpu),
            f"/audit?until={self.then}": Event.objects.filter(at__date__lt=self.then),
            f"/audit?actor={NOWHERE}": Event.objects.none(),
            f"/audit?q={NOWHERE}": Event.objects.none(),
        }.items():
            yield Read(path, entries(events.count()), PAGE)
        yield Read(f"/audit?holder_of={self.gpu}", saying(self.job.name), PAGE)
        yield Read("/software", saying(f">{Node.objects.count():,} rows", "Tesla T4"), HOME)
        for query in ("", "?q=T4", "?days=14&page=9"):
            yield Read(f"/bookings{query}", saying(self.booking.id), PAGE)
        yield Read(f"/search?q={NOWHERE}", saying(NOWHERE), PAGE)
        yield Read("/search?q=ab1", saying("GPU-"), PAGE)
        for days in (7, 90):
            yield Read(f"/usage?days={days}", saying(team), PAGE)
        yield Read("/capacity", saying(team, "Do we need"), PAGE)
        for page in ("usage", "capacity"):
            yield Read(f"/{page}?period=last-month&tz=Asia/Kolkata", saying(team), PAGE)
            yield Read(f"/{page}?days=365&tz=Europe/Berlin", saying(team), A_YEAR)

    def _details(self):
        yield Read(f"/nodes/{self.node}", saying(self.gpu, self.job.name), PAGE)
        for query in ("", "?span=28+days"):
            yield Read(f"/gpus/{self.gpu}{query}", saying(self.node, self.job.name), PAGE)
        yield Read(f"/gpus/{self.gpu}/vendor-report.txt", saying(self.gpu), PAGE)
        yield Read(f"/jobs/{self.job.id}", saying(self.allocation.id), PAGE)
        for job in self.job, Job.objects.exclude(ended_at=None).earliest("number"):
            yield Read(f"/jobs/{job.id}/receipt", saying(job.name), PAGE)
        yield Read(f"/allocations/{self.allocation.id}", saying(self.gpu), PAGE)
        yield Read(f"/bookings/{self.booking.id}", saying(self.booking.gpus[0]), PAGE)
        yield Read(f"/findings/{self.finding.pk}", saying(self.finding.node_id), PAGE)

    def _forms(self):
        for path in ("/account", "/add-node", "/import", "/jobs/submit", "/password"):
            yield Read(path, saying("<form"), PAGE)
        yield Read(f"/actions/cordon-node?target={self.node}", saying(self.node), PAGE)
        yield Read("/ping", saying("ok"), PAGE)
        yield Read("/api/docs", saying("swagger"), PAGE)

    def _admin(self):
        yield Read("/admin/", saying("/admin/inventory/gpu/"), PAGE)
        yield Read("/admin/scheduling/policy/", saying("<fieldset"), PAGE)
        for model in (each for each in admin.site._registry if each is not Policy):
            name = f"admin:{model._meta.app_label}_{model._meta.model_name}"
            total = model.objects.count()
            shown = min(total, NEWEST) if model is Event else total
            yield Read(reverse(f"{name}_changelist"), admin_table(shown), PAGE)
            if admin.site.get_model_admin(model).search_fields:
                yield Read(f"{reverse(f'{name}_changelist')}?q={NOWHERE}", admin_table(0), PAGE)
            if row := model.objects.order_by("pk").last():
                yield Read(reverse(f"{name}_change", args=[row.pk]), saying("<fieldset"), PAGE)

    def _api_lists(self):
        gpus, jobs, allocations, events = (
            Gpu.objects,
            Job.objects,
            Allocation.objects,
            Event.objects,
        )
        yield Read("/api/v1/gpus?limit=1000", items(min(1000, gpus.count())), THOUSAND_GPUS)
        for path, rows in {
            "nodes?": Node.objects,
            "software/nodes?": Node.objects,
            "bookings?": Booking.objects,
            f"gpus?node={self.node}&": gpus.filter(node=self.node),
            "gpus?q=ab1&": gpus.filter(uuid__contains="ab1"),
            "jobs?": jobs,
            "jobs?live=true&": jobs.filter(ended_at=None),
            "jobs?state=queued&": self.queue,
            f"jobs?name={self.job.name}&": jobs.filter(name=self.job.name),
            "allocations?": allocations,
            f"allocations?gpu={self.gpu}&": Holding.objects.filter(gpu=self.gpu),
            f"allocations?node={self.node}&": allocations.filter(node=self.node),
            f"allocations?at={ledger_time.now():%FT%T}&": self.live,
            "findings?": Finding.objects,
            "findings?open=true&": self.open,
            "scheduler-actions?": SchedulerAction.objects,
            f"scheduler-actions?node={self.node}&": SchedulerAction.objects.filter(node=self.node),
            "scheduler-actions?state=waiting&": SchedulerAction.objects.none(),
            "events?": events,
            f"events?from={self.then}&": events.filter(at__date__gte=self.then),
            f"events?gpu={self.gpu}&": events.filter(gpus__contains=self.gpu),
            f"events?job={self.job.id}&": events.filter(job=self.job.id),
        }.items():
            yield Read(f"/api/v1/{path}limit=1000", items(min(1000, rows.count())))
        for path, count in {"tokens": 0, "team-rules": 0, "mirrors": 1, "alert-routes": 1}.items():
            yield Read(f"/api/v1/{path}", items(count))

    def _api_details(self):
        for path, text in {
            f"nodes/{self.node}": self.gpu,
            f"gpus/{self.gpu}": self.allocation.id,
            f"gpus/{self.gpu}/readings": '"seconds":300',
            f"gpus/{self.gpu}/health": "xids",
            f"gpus/{self.gpu}/vendor-report": "to_attach",
            f"gpus/{self.gpu}/vendor-report.txt": self.gpu,
            "software": "Tesla T4",
            "occupancy": "Tesla T4",
            "me": "role",
            "policy": "fair_share",
            "starting": "No node starts jobs",
            f"starting/jobs/{self.job.id}": "instances",
            f"bookings/{self.booking.id}": self.booking.gpus[0],
            f"jobs/{self.job.id}": self.gpu,
            f"allocations/{self.allocation.id}": self.gpu,
            f"allocations/{self.allocation.id}/launch": "trainer",
            f"findings/{self.finding.pk}": self.finding.node_id,
            "capacity?days=365": "p95_wait_seconds",
            "allow-list": "exporter",
            "audit/head": "hash",
            "audit/key": "ed25519",
            f"jobs/{self.job.id}/receipt": self.gpu,
            "mirrors/east": "east",
            f"scheduler-actions/{SchedulerAction.objects.latest('pk').pk}": "give_back",
            "alert-routes/pager": "pager",
            "agent.pyz": "gpuledger_agent",
            "openapi.json": "/gpus",
        }.items():
            yield Read(f"/api/v1/{path}", saying(text))
        yield Read("/metrics", samples("gpu_state", Gpu.objects.count()))
        yield Read("/metrics?gpus=false", samples("node_state", Node.objects.count()))

    def _exports(self):
        tables = {"gpus": Gpu, "allocations": Allocation, "findings": Finding, "events": Event}
        for name, model in tables.items():
            count, goals = model.objects.count(), ALL_GPUS if model is Gpu else None
            yield Read(f"/api/v1/export/{name}.csv", lines(1 + count), goals)
            yield Read(f"/api/v1/export/{name}.jsonl", lines(count))
        for path in "/api/v1/audit/signed-head", "/audit/signed-head":  # each reads the whole trail
            yield Read(path, saying("signature"))
        later = Event.objects.filter(at__date__gte=self.then).count()
        yield Read(f"/api/v1/export/events.csv?from={self.then}", lines(1 + later))
        yield Read("/api/v1/software/nodes.csv", lines(1 + Node.objects.count()))
        yield Read("/api/v1/export/usage.csv", saying(*TEAMS))
        yield Read("/api/v1/export/usage.csv?by=user", saying(*TEAMS))
        year = f"to={ledger_time.now().date() - timedelta(days=1)}&tz=Europe/Berlin"
        yield Read(f"/api/v1/export/usage.csv?{year}", saying(*TEAMS), A_YEAR)
        yield Read("/api/v1/capacity/team.csv?days=365", saying(*TEAMS), A_YEAR)
        yield Read(f"/api/v1/export/usage.csv?node={self.node}", saying(self.job.team))
        tables |= {"nodes": Node, "jobs": Job, "audit": tables.pop("events")}
        for name, model in tables.items():
            rows = self.open if model is Finding else model.objects
            yield Read(
                f"/{name}?format=csv", lines(1 + rows.count()), ALL_GPUS if model is Gpu else None
            )
