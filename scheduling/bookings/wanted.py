"""The cards that a booking asks for, in the words of a job's short form."""

from msgspec import Struct

from gpuledger_common.errors import Invalid
from scheduling.spec.limits import MAX_GPUS_PER_ALLOCATION
from scheduling.spec.short import read_short
from scheduling.spec.types import DeviceRequest, JobSpec

MAX_TEXT = 200


class Wanted(Struct, frozen=True):
    gpus: int | None = None  # by default as many as `uuids` names, or else one
    model: str = ""
    min_memory: str = ""
    uuids: tuple[str, ...] = ()
    via: str = ""  # the mirror whose cards it wants

    @property
    def count(self) -> int:
        return (len(self.uuids) or 1) if self.gpus is None else self.gpus

    def check(self) -> None:
        if not 1 <= self.count <= MAX_GPUS_PER_ALLOCATION:
            raise Invalid(f"gpus must be from 1 to {MAX_GPUS_PER_ALLOCATION:,}.")
        if self.uuids and self.count > len(self.uuids):
            raise Invalid(
                f"gpus is {self.count}, but uuids names only {len(self.uuids)}. "
                "Name more, or leave gpus out."
            )
        check_text("via", self.via)
        check_text("model", self.model)
        check_text("min_memory", self.min_memory)

    def as_job(self) -> JobSpec:
        """A job that asks for any one of the cards."""
        rules = {"model": self.model, "min_memory": self.min_memory, "uuids": list(self.uuids)}
        return read_short({"name": "booking", "gpus": 1, **rules})

    def any_card(self) -> DeviceRequest:
        return self.as_job().demand.groups[0].tasks[0].devices[0]


def check_text(name: str, text: str) -> None:
    if len(text) > MAX_TEXT or not text.isprintable():
        raise Invalid(f"{name} must be one line of at most {MAX_TEXT} characters.")
