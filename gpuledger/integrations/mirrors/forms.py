"""The admin's form for a mirror."""

from collections.abc import Sequence
from typing import Any, cast

from django import forms

from accounts.admin_forms import EditForm
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.settings import Settings

SECRETS = ("token", "client_certificate")
KEPT = "It is never shown again. Leave it empty to keep the present one."
KUBERNETES_HELP = {
    "url": "The API server's, such as https://k8s.example.org:6443",
    "tls_server_name": "If its certificate does not name the URL's host. Often kubernetes.",
}


class SecretText(forms.Textarea):
    def format_value(self, value: object) -> None:
        """The secret is never rendered, even when the form is shown again with errors."""


class WordsField(forms.Field):
    """A list of names, with spaces or commas between them."""

    def to_python(self, value: Any) -> list[str]:
        return value if isinstance(value, list) else _words(value or "")

    def prepare_value(self, value: Any) -> Any:
        return " ".join(value) if isinstance(value, list) else value


class NamespacesField(forms.Field):
    """Lines of TEAM: NAMESPACE NAMESPACE."""

    widget = forms.Textarea({"rows": 3, "class": "vLargeTextField"})

    def to_python(self, value: Any) -> dict[str, list[str]]:
        if isinstance(value, dict):
            return value
        by_team: dict[str, list[str]] = {}
        for line in filter(str.strip, (value or "").splitlines()):
            team, _, namespaces = line.rpartition(":")
            if not team.strip():
                raise forms.ValidationError("Write each line as TEAM: NAMESPACE NAMESPACE.")
            by_team.setdefault(team.strip(), []).extend(_words(namespaces))
        return by_team

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return "\n".join(f"{team}: {' '.join(names)}" for team, names in value.items())


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _ticks(choices: Sequence[Any], help_text: str) -> forms.MultipleChoiceField:
    widget = forms.CheckboxSelectMultiple
    return forms.MultipleChoiceField(
        required=False, choices=choices, widget=widget, help_text=help_text
    )


class MirrorForm(EditForm[Mirror]):
    token = forms.CharField(
        required=False,
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text="The SecretID of a Nomad ACL token, or the token of a Kubernetes service "
        f"account. {KEPT} A new URL needs it again.",
    )
    client_certificate = forms.CharField(
        required=False,
        widget=SecretText(
            {"class": "vLargeTextField", "rows": 4, "autocomplete": "off", "data-secret": True}
        ),
        help_text=f"With its key, in PEM, if the cluster asks for one. {KEPT}",
    )
    forget_secrets = forms.BooleanField(
        required=False, help_text="Drop the stored token and client certificate."
    )
    may = _ticks(Mirror.Right.choices, "With none, it only reads. The token needs these too.")
    namespaces = NamespacesField(
        required=False, help_text="A line for each team, as in vision: cv lab. * is every team."
    )
    drivers = WordsField(required=False, widget=forms.TextInput({"class": "vTextField"}))
    allow = _ticks(
        Mirror.Allowance.choices,
        "Each lets any submitter reach beyond their container, to the host or to secrets.",
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if "may" in self.fields and self.instance.kind != Mirror.Kind.NOMAD:
            rights = [each for each in Mirror.Right.choices if each[0] != Mirror.Right.PLACE]
            cast(forms.ChoiceField, self.fields["may"]).choices = rights
            for name, text in KUBERNETES_HELP.items():
                self.fields[name].help_text = text

    def settings(self) -> Settings:
        """Of the fields that this page has."""
        given = self.cleaned_data
        if_empty = "" if given.get("forget_secrets") else None
        values = {name: given[name] for name in Settings.__struct_fields__ if name in given}
        for name in SECRETS:
            values[name] = given[name] or if_empty
        return Settings(**values)
