from datetime import datetime, timedelta

from django.db import models


class Installation(models.Model):
    """What every process that uses this database must agree on, in a single row."""

    secret_key_digest = models.CharField(max_length=64)
    authority_pin = models.CharField(max_length=64)
    pulse_at = models.DateTimeField(null=True, help_text="When a worker last ran beat's pulse")


class Clock(models.Model):
    """A machine's clock during one boot. `zero` changes only when the clock is stepped."""

    boot = models.CharField(primary_key=True, max_length=64)
    zero = models.FloatField(help_text="Its Unix time less the machine's uptime")
    ledger_zero = models.FloatField(help_text="The same, by the clock that the ledger follows")
    read_at = models.DateTimeField()


class ClockStep(models.Model):
    """A recent step of the clock, with what is needed to undo it if the clock is corrected."""

    number = models.BigIntegerField(primary_key=True, help_text="Of its event")
    seconds = models.FloatField(help_text="Below zero for a step back")
    landed_at = models.DateTimeField(help_text="What the clock read just after it")
    noticed_at = models.DateTimeField(help_text="The same moment, by today's clock")
    notes = models.JSONField(null=True, help_text="Empty if it undid another, or was undone")

    @property
    def length(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    @property
    def left_at(self) -> datetime:
        return self.landed_at - self.length

    def __str__(self) -> str:
        way = "forward" if self.seconds > 0 else "back"
        return f"The server's clock was stepped {way} by {abs(self.seconds):,.0f} s"
