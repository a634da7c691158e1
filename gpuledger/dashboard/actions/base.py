from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from django import forms
from django.core.validators import ProhibitNullCharactersValidator

from accounts.roles import Actor, Role


class Targets(forms.Field):
    widget = forms.MultipleHiddenInput
    default_error_messages = {"required": "Nothing was chosen. Go back and tick at least one."}
    default_validators = [lambda values: ProhibitNullCharactersValidator()("".join(values))]


def reason(label: str = "Reason", *, required: bool = False) -> forms.CharField:
    return forms.CharField(label=label if required else f"{label} (optional)", required=required)


class Action(forms.Form):
    """A button, the fields that it asks for, and the service that it calls for each target."""

    name: ClassVar[str]
    label: ClassVar[str]
    effect = ""
    role: ClassVar[Role] = Role.OPERATOR
    is_dangerous: ClassVar[bool] = False

    target = Targets()

    def __init__(self, data: Mapping[str, Any] | None = None, **initial: Any) -> None:
        super().__init__(data, initial=initial, auto_id=f"{self.name}-%s")

    def run(self, target: str, actor: Actor) -> str:
        """Returns what happened, as a sentence."""
        raise NotImplementedError

    def describe(self, targets: Sequence[str]) -> Sequence[str]:
        return targets


def choice_of(form: Action, label: str, options: Sequence[tuple[str, str]]) -> Action:
    """Lets the person tick which targets. A single one is named too, and ticked already."""
    form.fields["target"] = forms.MultipleChoiceField(
        label=label, choices=options, widget=forms.CheckboxSelectMultiple
    )
    if len(options) == 1:
        form.initial["target"] = [value for value, _ in options]
    return form
