from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import admin as _registers_groups  # noqa: F401
from django.contrib.auth import password_validation, update_session_auth_hash
from django.contrib.auth.models import Group
from django.http import HttpRequest

from accounts import services
from accounts.admin_base import ServiceAdmin
from accounts.admin_forms import EditForm
from accounts.models import Team, User
from accounts.roles import Actor, Role
from audit.admin_base import by_presence

# Roles decide everything, so Django's groups would only mislead.
admin.site.unregister(Group)


class TeamForm(EditForm[Team]):
    pass


@admin.register(Team)
class TeamAdmin(ServiceAdmin[Team]):
    can_add = can_edit = True
    form = TeamForm
    fields = ["name", "gpu_quota"]
    list_display = ["name", "gpu_quota"]
    list_filter = [by_presence("gpu_quota", "quota", empty="No limit", filled="Limited")]
    search_fields = ["name"]
    ordering = ["name"]
    history_filter = "team"

    def get_readonly_fields(self, request: HttpRequest, obj: Team | None = None) -> list[str]:
        return ["name"] if obj else []

    def save_through_services(self, row: Team, form: forms.BaseForm, actor: Actor) -> None:
        services.set_quota(team=row.name, gpus=row.gpu_quota, actor=actor)


class UserForm(EditForm[User]):
    new_password = forms.CharField(
        required=False,
        strip=False,
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text="At least 8 characters. Leave it empty to keep the present one.",
    )

    def clean_new_password(self) -> str:
        password: str = self.cleaned_data["new_password"]
        if password:
            password_validation.validate_password(password)
        elif not self.instance.pk:
            raise forms.ValidationError("A new user needs a password.")
        return password


@admin.register(User)
class UserAdmin(ServiceAdmin[User]):
    role = Role.ADMIN
    can_add = can_edit = True
    form = UserForm
    fields = ["username", "email", "role", "team", "is_active", "new_password", "last_login"]
    list_display = ["username", "role", "team", "is_active", "last_login"]
    list_filter = ["role", "is_active", "team"]
    list_select_related = ["team"]
    search_fields = ["username", "email"]
    ordering = ["username"]

    def get_readonly_fields(self, request: HttpRequest, obj: User | None = None) -> list[str]:
        # Jobs and events name their user, so a new name would inherit or orphan them.
        return ["username", "last_login"] if obj else ["last_login"]

    def save_through_services(self, row: User, form: forms.BaseForm, actor: Actor) -> None:
        if password := form.cleaned_data["new_password"]:
            row.set_password(password)
        services.save_user(user=row, actor=actor)

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if obj == request.user:
            update_session_auth_hash(request, obj)
