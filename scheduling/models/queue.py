"""What one pass over the queue, or one write, leaves for the next."""

from django.db import models

from scheduling.models.jobs import Job


class StoredGuards(models.Model):
    """What the last pass kept for long-waiting jobs, in a single row. Readers make no pass."""

    guards_json = models.TextField()


class UnfinishedStop(models.Model):
    """A job that has ended with more allocations than one write may release."""

    job = models.OneToOneField(Job, primary_key=True, on_delete=models.PROTECT, related_name="+")
    actor = models.CharField(max_length=220)
    await_poll = models.BooleanField()
