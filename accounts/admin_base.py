"""An admin whose every edit is a call to a service, made as the signed-in person."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from django import forms
from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from accounts.admin_forms import ReasonForm
from accounts.models import User
from accounts.roles import Actor, Role
from audit import trail
from gpuledger_common.admin import ReadOnlyAdmin
from gpuledger_common.errors import Refusal

M = TypeVar("M", bound=Model)
MAX_ROWS = 2000  # of one action: each is a write of its own, inside one request
ROWS_NAMED = 20
REFUSALS_SHOWN = 5
# In the request's META, between a refused save and the page that says so.
REFUSAL = "gpuledger.refusal"


def actor_of(request: HttpRequest) -> Actor:
    return cast(User, request.user).actor


class ServiceAdmin(ReadOnlyAdmin[M]):
    role = Role.OPERATOR
    can_add = False
    can_edit = False  # then `form` is an EditForm, and `save_through_services` stores it
    refusals: tuple[type[Exception], ...] = (Refusal,)

    def has_view_permission(self, request: HttpRequest, obj: M | None = None) -> bool:
        return super().has_view_permission(request) and actor_of(request).can(self.role)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.can_add and self.has_view_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: M | None = None) -> bool:
        return self.can_edit and self.has_view_permission(request)

    def save_through_services(self, row: M, form: forms.BaseForm, actor: Actor) -> None:
        raise NotImplementedError

    def save_model(self, request: HttpRequest, obj: M, form: Any, change: bool) -> None:
        self.save_through_services(obj, form, actor_of(request))

    def changeform_view(self, request: HttpRequest, *arguments: Any, **options: Any) -> Any:
        if request.method == "POST":
            try:
                # Under the lock, the row that the form reads is the row that it changes.
                with trail.write_transaction():
                    return super().changeform_view(request, *arguments, **options)
            except self.refusals as refusal:
                request.META[REFUSAL] = str(refusal)
        return super().changeform_view(request, *arguments, **options)

    def get_form(self, request: HttpRequest, *arguments: Any, **options: Any) -> Any:
        form: Any = super().get_form(request, *arguments, **options)  # a new class each time
        form.refusal = request.META.get(REFUSAL, "")
        return form

    def actions_for(self, row: M) -> list[str]:
        """The actions that are offered as buttons on a row's own page."""
        return []

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *arguments: Any, **options: Any
    ) -> HttpResponse:
        if row := context["original"]:
            offered = self.get_actions(request)
            names = [name for name in self.actions_for(row) if name in offered]
            context["row_actions"] = [(name, name.replace("_", " ")) for name in names]
        return super().render_change_form(request, context, *arguments, **options)

    def form_page(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = self.admin_site.each_context(request)
        return render(request, template, {**shared, "opts": self.opts, **context})

    def _is_too_many(self, request: HttpRequest, rows: QuerySet[M], most: int) -> bool:
        if is_too_many := rows.count() > most:
            messages.error(request, f"Select at most {self.counted(most)} for that.")
        return is_too_many

    def apply(
        self,
        request: HttpRequest,
        rows: QuerySet[M],
        done: str,
        service: Callable[[M], object],
        most: int = MAX_ROWS,
    ) -> None:
        """Each row stands alone, so that one refusal does not hold back the rest."""
        if self._is_too_many(request, rows, most):
            return
        listed, refused = list(rows), []
        for row in listed:
            try:
                service(row)
            except self.refusals as refusal:
                refused.append(str(refusal))
        if len(listed) > len(refused):
            messages.success(request, f"{done} {self.counted(len(listed) - len(refused))}.")
        for cause in refused[:REFUSALS_SHOWN]:
            messages.error(request, f"Refused: {cause}")
        if len(refused) > REFUSALS_SHOWN:
            messages.error(request, f"{len(refused) - REFUSALS_SHOWN:,} more were refused.")

    def confirm(
        self,
        request: HttpRequest,
        rows: QuerySet[M],
        *,
        words: tuple[str, str],
        effect: str,
        service: Callable[[M, str], object],
        form_class: type[forms.Form] = ReasonForm,
    ) -> HttpResponse | None:
        """Asks for a reason, then applies the service. `words` are such as Stop and Stopped."""
        return self.ask(
            request,
            rows,
            words=words,
            effect=effect,
            service=lambda row, given: service(row, given.get("reason", "")),
            form_class=form_class,
        )

    def ask(
        self,
        request: HttpRequest,
        rows: QuerySet[M],
        *,
        words: tuple[str, str],
        effect: str,
        service: Callable[[M, dict[str, Any]], object],
        form_class: type[forms.Form],
        initial: dict[str, Any] | None = None,
        button: str = "",
        most: int = MAX_ROWS,
    ) -> HttpResponse | None:
        """Shows the form, then applies the service to each row with the form's values."""
        form = form_class(request.POST if "confirmed" in request.POST else None, initial=initial)
        if form.is_valid():
            self.apply(request, rows, words[1], lambda row: service(row, form.cleaned_data), most)
            return None
        if self._is_too_many(request, rows, most):
            return None
        count = rows.count()
        return self.form_page(
            request,
            "admin/confirm.html",
            title=f"{words[0]} {self.counted(count)}",
            button=button or words[0],
            effect=effect,
            form=form,
            rows=[self.named(row) for row in rows[:ROWS_NAMED]],
            unnamed=max(0, count - ROWS_NAMED),
            selected=request.POST.getlist(ACTION_CHECKBOX_NAME),
        )

    def named(self, row: M) -> str:
        """Enough to be sure of the row, on the page that asks before an action."""
        return str(row)

    def counted(self, count: int) -> str:
        return (
            f"{count:,} {self.opts.verbose_name if count == 1 else self.opts.verbose_name_plural}"
        )
