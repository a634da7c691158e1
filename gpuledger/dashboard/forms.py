from datetime import UTC, datetime
from typing import Any

from django import forms

from gpuledger.api.plans import read_variables
from scheduling.models import Allocation
from scheduling.spec.types import SpecError

SUBJECTS = ("node", "gpu", "job", "allocation", "finding", "team", "user", "token")


class PastedText(forms.CharField):
    """Text as it would be in a file, so that line numbers and digests match the API's."""

    def __init__(self, *, rows: int, placeholder: str = "", **options: Any) -> None:
        attributes = {"rows": rows, "placeholder": placeholder, "spellcheck": "false"}
        super().__init__(strip=False, widget=forms.Textarea(attributes), **options)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")


class JobForm(forms.Form):
    source = PastedText(
        label="Job",
        rows=18,
        placeholder='{"name": "train", "gpus": 2, "model": "A100"}',
        help_text="Nomad HCL or JSON, an Arvados container request, or the short form.",
    )
    variables = PastedText(rows=2, required=False, help_text="For HCL: NAME=VALUE, one a line.")
    team = forms.CharField(required=False, help_text="Empty: the job's own team, or else yours.")
    replace = forms.BooleanField(required=False, label="Replace my live job of the same name")

    def clean_variables(self) -> dict[str, str]:
        lines = self.cleaned_data["variables"].splitlines()
        try:
            return read_variables(line for line in lines if line.strip())
        except SpecError as error:
            raise forms.ValidationError(str(error)) from error


class ReportForm(forms.Form):
    task = forms.ChoiceField(required=False, label="Whose container printed it")
    text = PastedText(
        label="Output of nvidia-smi -L",
        rows=5,
        placeholder="GPU 0: NVIDIA … (UUID: GPU-…)",
        help_text="Run it inside the container. It is recorded as self-reported, under your name.",
    )

    def __init__(self, allocation: Allocation, data: Any) -> None:
        super().__init__(data)
        tasks = [(name, f"Task {name}") for name in allocation.gpus_by_task]
        choice = self.fields["task"]
        if len(tasks) > 1 and isinstance(choice, forms.ChoiceField):
            choice.choices = [*tasks, ("", "The whole allocation")]
        else:
            del self.fields["task"]


class Moment(forms.DateTimeField):
    widget = forms.DateTimeInput({"type": "datetime-local"})

    def to_python(self, value: Any) -> datetime | None:
        moment: datetime | None = super().to_python(value)
        try:
            return moment and moment.astimezone(UTC)
        except OverflowError as error:
            raise forms.ValidationError("That time is out of range.") from error


class EventFilter(forms.Form):
    q = forms.CharField(label="Text", required=False)
    subject = forms.ChoiceField(
        label="About", required=False, choices=[("", "anything"), *((s, s) for s in SUBJECTS)]
    )
    actor = forms.CharField(label="Who", required=False)
    node = forms.CharField(required=False)
    gpu = forms.CharField(label="GPU", required=False)
    team = forms.CharField(required=False)
    job = forms.CharField(label="Job id", required=False)
    allocation = forms.CharField(label="Allocation id", required=False)
    since = Moment(label="From (UTC)", required=False)
    until = Moment(label="To (UTC)", required=False)
    before = forms.IntegerField(required=False, widget=forms.HiddenInput)
