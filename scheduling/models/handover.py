from functools import cached_property

import msgspec
from django.db import models
from django.db.models import Q

from gpuledger_agent.wire import Host, Labels
from inventory.models import Node
from scheduling.models.allocations import Allocation
from scheduling.models.jobs import Job
from scheduling.spec.documents import Document


class HandedJob(models.Model):
    """A live job's JSON, from which each job that Nomad is sent is made."""

    job = models.OneToOneField(Job, primary_key=True, related_name="+", on_delete=models.PROTECT)
    document_json = models.TextField(help_text="It may hold secrets.")

    @cached_property
    def document(self) -> Document:
        document: Document = msgspec.json.decode(self.document_json)
        return document


class Handover(models.Model):
    """One job in Nomad, with a group for each of some instances that were placed together."""

    id = models.CharField(primary_key=True, max_length=128, help_text="The job's ID in Nomad")
    job = models.ForeignKey(Job, related_name="handovers", on_delete=models.PROTECT)
    via = models.CharField(max_length=200)
    namespace = models.CharField(max_length=200)
    is_service = models.BooleanField()
    is_open = models.BooleanField(default=True, help_text="Nomad may have, or get, work of it")
    sent_at = models.DateTimeField(null=True, help_text="Stored before each try to register it")
    create_index = models.BigIntegerField(null=True, help_text="Set once Nomad is seen to have it")
    place_by = models.DateTimeField(null=True, help_text="What is unplaced by then is withdrawn")
    due_at = models.DateTimeField(null=True, help_text="Empty while it is only followed")
    error = models.TextField(blank=True, help_text="Why the last try got no further")

    class Meta:
        indexes = [
            models.Index(fields=["via", "due_at"], condition=Q(is_open=True), name="handover_open")
        ]

    def __str__(self) -> str:
        return self.id


class HandedInstance(models.Model):
    """An allocation of ours, as a group of a job in Nomad."""

    allocation = models.OneToOneField(
        Allocation, primary_key=True, related_name="+", on_delete=models.PROTECT
    )
    handover = models.ForeignKey(Handover, related_name="instances", on_delete=models.PROTECT)
    group = models.TextField(help_text="Its name in Nomad")
    status = models.CharField(max_length=20, blank=True, help_text="Of Nomad's allocation")
    reason = models.TextField(blank=True, help_text="Why it left, if Nomad or a fault caused that")


class OfferedNode(msgspec.Struct, frozen=True):
    """A node as its Nomad has it."""

    remote_id: str
    unavailable: str  # completes "<name> is ..."
    labels: Labels
    host: Host  # less what Nomad reserves
    uuids: tuple[str, ...]
    withheld: dict[str, str]  # by UUID, why Nomad could not give us the card
    taken: tuple[int, int, int]  # the CPU, memory and disk of Nomad's own allocations


class Offer(models.Model):
    """What a node of a mirror that may place has for the jobs that are handed over to it."""

    node = models.OneToOneField(Node, primary_key=True, related_name="+", on_delete=models.PROTECT)
    via = models.CharField(max_length=200)
    offered_json = models.TextField()

    @cached_property
    def offered(self) -> OfferedNode:
        return msgspec.json.decode(self.offered_json, type=OfferedNode)
