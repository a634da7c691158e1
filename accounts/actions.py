"""The base of the actions that people take from the dashboard and the admin.

An action is defined once, in the app that it belongs to. The dashboard offers it when it is listed
in `gpuledger.dashboard.actions.ACTIONS`, and a model's admin offers it through `admin_action`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from django import forms
from django.core.validators import ProhibitNullCharactersValidator

from accounts.roles import Actor, Role
from audit.trail import MAX_REASON


class TargetsField(forms.Field):
    """The primary keys of the rows to act on."""

    widget = forms.MultipleHiddenInput
    default_error_messages = {"required": "Nothing was chosen. Go back and tick at least one."}
    default_validators = [lambda values: ProhibitNullCharactersValidator()("".join(values))]


class ReasonField(forms.CharField):
    def __init__(self, label: str = "Reason", *, required: bool = False) -> None:
        super().__init__(
            label=label if required else f"{label} (optional)",
            required=required,
            max_length=MAX_REASON,
        )


class Action(forms.Form):
    """The fields that an action asks for, the words that describe it, and its call to a service."""

    role: ClassVar[Role] = Role.OPERATOR
    # What the action will do. A person reads this before confirming.
    effect = ""

    # The admin counts rows after these words, as in "Stop 2 jobs" and "Stopped 2 jobs."
    verb: ClassVar[str]
    past_tense: ClassVar[str]

    # Only the dashboard needs these three: the last part of the URL, and how the button looks.
    name: ClassVar[str] = "action"
    label: ClassVar[str]
    is_dangerous: ClassVar[bool] = False

    target = TargetsField()

    def __init__(self, data: Mapping[str, Any] | None = None, **initial: Any) -> None:
        super().__init__(data, initial=initial, auto_id=f"{self.name}-%s")

    @property
    def values(self) -> dict[str, Any]:
        """What the person filled in, by the name of each field."""
        return {name: value for name, value in self.cleaned_data.items() if name != "target"}

    def run(self, target: str, actor: Actor) -> str | None:
        """Acts on one row. An action on the dashboard returns a sentence about the result."""
        raise NotImplementedError

    def warnings(self, target: str) -> Sequence[str]:
        """What the admin warns of after `run` has succeeded for this row."""
        return ()

    def describe(self, targets: Sequence[str]) -> Sequence[str]:
        """A line for each row, for the page that asks for confirmation."""
        return targets
