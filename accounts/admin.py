from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.contrib.auth import admin as _registers_groups  # noqa: F401
from django.contrib.auth import password_validation, update_session_auth_hash
from django.contrib.auth.models import Group
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from accounts import services
from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm
from accounts.models import SignIn, User
from accounts.roles import Actor, Role
from audit import trail

# Roles decide everything, so Django's groups would only mislead.
admin.site.unregister(Group)
IDENTITY = ("oidc_issuer", "oidc_subject")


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
        return password

    def clean(self) -> dict[str, Any]:
        values = super().clean()
        password = values.get("new_password")
        if values.get("sign_in", self.instance.sign_in) == SignIn.PASSWORD:
            if password == "" and (not self.instance.pk or "sign_in" in self.changed_data):
                self.add_error("new_password", "This user needs a password.")
        elif password:
            self.add_error("new_password", "A user who signs in through the provider has none.")
        elif not (values.get("email") or self.instance.oidc_subject):
            self.add_error("email", "The provider's user is matched by this address.")
        return values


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
    actions = ["deactivate", "unlink"]

    def get_fields(self, request: HttpRequest, obj: User | None = None) -> list[Any]:
        if settings.OIDC or (obj and obj.sign_in != SignIn.PASSWORD):
            return [*self.fields[:5], "sign_in", *self.fields[5:], *IDENTITY]
        return [*self.fields]

    def get_readonly_fields(self, request: HttpRequest, obj: User | None = None) -> list[str]:
        # Jobs and events name their user, so a new name would inherit or orphan them.
        return [*(["username"] if obj else []), "last_login", *IDENTITY]

    def save_through_services(self, row: User, form: forms.BaseForm, actor: Actor) -> None:
        if password := form.cleaned_data["new_password"]:
            row.set_password(password)
        elif row.sign_in != SignIn.PASSWORD and row.has_usable_password():
            row.set_unusable_password()  # or it would outlive their leaving the provider
        services.save_user(user=row, actor=actor)

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if obj == request.user:
            update_session_auth_hash(request, obj)

    def actions_for(self, row: User) -> list[str]:
        return ["unlink"] if row.oidc_subject else []

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        actions = super().get_actions(request)
        return {name: each for name, each in actions.items() if settings.OIDC or name != "unlink"}

    @admin.action(description="Deactivate selected users", permissions=["change"])
    def deactivate(self, request: HttpRequest, users: QuerySet[User]) -> HttpResponse | None:
        @trail.write_transaction()
        def service(user: User, _: str) -> None:
            user.refresh_from_db()
            user.is_active = False
            services.save_user(user=user, actor=actor_of(request))

        return self.confirm(
            request,
            users,
            words=("Deactivate", "Deactivated"),
            effect="They are signed out, and cannot sign in. Their jobs carry on.",
            service=service,
            form_class=forms.Form,
        )

    @admin.action(description="Unlink selected users from the provider", permissions=["view"])
    def unlink(self, request: HttpRequest, users: QuerySet[User]) -> HttpResponse | None:
        return self.confirm(
            request,
            users,
            words=("Unlink", "Unlinked"),
            effect="The next person to sign in with the same verified email address gets the user.",
            service=lambda user, _: services.unlink_user(user=user, actor=actor_of(request)),
            form_class=forms.Form,
        )
