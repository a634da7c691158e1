import json
from functools import partial
from typing import Any

from django import forms

from accounts.admin_forms import TeamInput
from gpuledger.api.plans import read_variables
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad import intake
from inventory.pasted_gpus import gpus_listed
from scheduling.models import Allocation
from scheduling.placement.options import SubmitOptions
from scheduling.spec.types import SpecError


class PastedText(forms.CharField):
    """Text as a file would hold it, so that line numbers and digests match the API's."""

    def __init__(self, *, rows: int, placeholder: str = "", **options: Any) -> None:
        attributes = {"rows": rows, "placeholder": placeholder, "spellcheck": "false"}
        super().__init__(strip=False, widget=forms.Textarea(attributes), **options)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")


def hinted(placeholder: str, **attributes: str) -> forms.TextInput:
    return forms.TextInput({"placeholder": placeholder, "autocomplete": "off", **attributes})


class JobForm(forms.Form):
    """What the two ways to describe a job share."""

    team = forms.CharField(
        required=False, widget=TeamInput, help_text="Empty: the job's own team, or else yours."
    )
    folder = forms.CharField(
        required=False, widget=hinted("~"), help_text="Where a node that starts jobs runs it."
    )
    booking = forms.CharField(required=False, widget=hinted("none, or such as book-…"))
    nvlink = forms.BooleanField(required=False, label="It must have GPUs that NVLink joins")
    preemptible = forms.BooleanField(
        required=False, label="It may be stopped for a job with a better claim, and wait again"
    )
    replace = forms.BooleanField(required=False, label="Replace my live job of the same name")

    def submission(self) -> dict[str, Any]:
        """What both a preview and a submission take."""
        given = self.cleaned_data
        return {
            "source": self.job_source(),
            "variables": given.get("variables"),
            "team": given["team"],
            "replace": given["replace"],
            "options": SubmitOptions(
                booking=given["booking"],
                preemptible=given["preemptible"] or None,
                nvlink=given["nvlink"] or None,
            ),
        }

    def job_source(self) -> str:
        raise NotImplementedError


class PastedJobForm(JobForm):
    field_order = ("source", "variables", "via")

    source = PastedText(
        label="Job",
        rows=18,
        placeholder='{"name": "train", "gpus": 2, "model": "A100"}',
        help_text="Nomad HCL or JSON, an Arvados container request, or the short form.",
    )
    variables = PastedText(rows=2, required=False, help_text="For HCL: NAME=VALUE, one a line.")
    via = forms.CharField(label="Run by", required=False, widget=forms.Select)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        mirrors = [each.name for each in Mirror.objects.order_by("name") if each.can(intake.PLACE)]
        choices = [(name, f"Nomad, via the mirror {name}") for name in mirrors]
        self.fields["via"].widget.choices = [("", "No other scheduler"), *choices]
        # A choice that was made must be refused, and not dropped, if its mirror has since gone.
        if not (choices or self.data.get("via")):
            del self.fields["via"]

    def submission(self) -> dict[str, Any]:
        via = self.cleaned_data.get("via")
        return super().submission() | {"handover": partial(intake.prepare, via) if via else None}

    def clean_folder(self) -> str:
        if self.cleaned_data.get("via") and self.cleaned_data["folder"]:
            raise forms.ValidationError("Nomad gives each task a folder. Leave this empty.")
        return str(self.cleaned_data["folder"])

    def clean_variables(self) -> dict[str, str]:
        lines = self.cleaned_data["variables"].splitlines()
        try:
            return read_variables(line for line in lines if line.strip())
        except SpecError as error:
            raise forms.ValidationError(str(error)) from error

    def job_source(self) -> str:
        return str(self.cleaned_data["source"])


class ShortJobForm(JobForm):
    """The short form, a field for each key. The job's own reader checks the values."""

    field_order = (
        *("name", "gpus", "model", "min_memory", "uuids", "gpu_memory", "count", "cpus", "memory"),
        *("priority", "time_limit", "team", "booking", "image", "command", "folder"),
    )

    name = forms.CharField(widget=hinted("train"))
    gpus = forms.IntegerField(label="GPUs each", required=False, widget=hinted("1"))
    model = forms.CharField(required=False, widget=hinted("any", list="models"))
    min_memory = forms.CharField(label="Least memory", required=False, widget=hinted("40 GiB"))
    uuids = PastedText(
        label="Only these UUIDs",
        rows=2,
        required=False,
        placeholder="Any text with UUIDs or serial numbers",
    )
    gpu_memory = forms.CharField(
        label="Share of one GPU", required=False, widget=hinted("all, or such as 10 GiB")
    )
    cpus = forms.FloatField(label="CPU cores each", required=False, widget=hinted("no limit"))
    memory = forms.CharField(label="Host memory each", required=False, widget=hinted("no limit"))
    count = forms.IntegerField(label="Instances", required=False, widget=hinted("1"))
    priority = forms.IntegerField(required=False, widget=hinted("50"))
    time_limit = forms.CharField(required=False, widget=hinted("none, or such as 8h"))
    image = forms.CharField(required=False)
    command = forms.CharField(
        required=False, help_text="No shell runs it. For pipes or variables, use sh -c '…'."
    )

    def clean_uuids(self) -> list[str]:
        return gpus_listed(self.cleaned_data["uuids"])

    def job_source(self) -> str:
        given = {k: v for k, v in self.cleaned_data.items() if k not in JobForm.base_fields}
        job = {key: value for key, value in given.items() if value or value == 0}
        return json.dumps(job, indent=2, ensure_ascii=False)


class ImportForm(forms.Form):
    name = forms.CharField(label="The node's name", max_length=200)
    text = PastedText(
        label="What it printed",
        rows=16,
        placeholder="GPU 0: NVIDIA … (UUID: GPU-…)",
        help_text="Also read: nvidia-smi -q, --query-gpu as CSV, and dcgm-exporter's metrics.",
    )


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
