from django.core.management import call_command

from accounts.models import User
from audit.models import Event


def test_djangos_user_commands_leave_events_and_no_password(db, monkeypatch):
    call_command("createsuperuser", username="root", email="", interactive=False)
    monkeypatch.setattr("getpass.getpass", lambda prompt: "a long new password")
    call_command("changepassword", "root")
    user = User.objects.get()
    assert (user.role, user.check_password("a long new password")) == ("admin", True)
    created, edited = Event.objects.order_by("number")
    assert (created.kind, created.actor) == ("user.created", "command line")
    assert (edited.kind, edited.after) == ("user.edited", '{"password":"changed"}')
