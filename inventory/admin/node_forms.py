from typing import Any

from django import forms

from inventory.admin.cordons import CordonForm
from inventory.models import Node

EXAMPLE = """{"nodes": [{"name": "lab-1", "gpus": [
  {"uuid": "GPU-…", "model": "NVIDIA L4", "memory": 23034}
]}]}"""


class NodeForm(CordonForm[Node]):
    meta = forms.JSONField(
        required=False,
        widget=forms.Textarea({"rows": 3, "class": "pasted"}),
        help_text='What jobs read as ${meta.KEY}, such as {"rack": "r1"}.',
    )
    address = forms.CharField(help_text="The host name or IP address that the server polls.")
    port = forms.IntegerField()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if agent := getattr(self.instance, "agent", None):
            self.initial.update(address=agent.address, port=agent.port)
        else:
            del self.fields["address"], self.fields["port"]

    def clean_meta(self) -> dict[str, str]:
        meta = self.cleaned_data["meta"]
        if meta is None:
            return {}
        if not (isinstance(meta, dict) and all(isinstance(each, str) for each in meta.values())):
            raise forms.ValidationError('Give an object whose values are text: {"rack": "r1"}.')
        return meta


class FleetForm(forms.Form):
    fleet = forms.CharField(
        label="Fleet file",
        strip=False,
        widget=forms.Textarea({"rows": 20, "class": "pasted", "placeholder": EXAMPLE}),
        help_text="It declares these nodes, or replaces what was declared under their names. "
        "Send a file of over 2 MB to POST /api/v1/nodes instead.",
    )
