"""A session that has ended stays ended."""

import pytest
from django.test import Client

from accounts.models import User
from tests.admin.actions import act
from tests.dashboard.browser import PASSWORD, send, sign_in
from tests.security.test_oidc import USERS, VERIFIED, arrive

pytestmark = pytest.mark.django_db


def set_active(admin, user, is_active):
    send(admin, admin.get(f"{USERS}{user.pk}/change/"), is_active="on" if is_active else None)
    assert User.objects.get(pk=user.pk).is_active == is_active


def by_the_action(admin, user):
    act(admin, USERS, "deactivate", user.pk)


def by_the_form(admin, user):
    set_active(admin, user, False)


def by_a_script(admin, user):
    user.is_active = False
    user.save(update_fields=["is_active"])


@pytest.mark.parametrize("deactivate", [by_the_action, by_the_form, by_a_script])
def test_reactivating_a_user_does_not_bring_back_their_session(deactivate):
    admin, ana = sign_in("root", "admin"), User.objects.create_user("ana", password=PASSWORD)
    for _ in range(2):
        browser = Client()
        browser.post("/login", {"username": "ana", "password": PASSWORD})
        assert browser.get("/").status_code == 200

        deactivate(admin, ana)
        set_active(admin, ana, True)

        assert browser.get("/api/v1/nodes").status_code == 401
        assert browser.get("/").status_code == 302


def test_nor_does_saving_a_copy_that_was_read_earlier():
    admin, browser = sign_in("root", "admin"), sign_in("ana", "viewer")
    ana = User.objects.get(username="ana")
    by_the_action(admin, ana)
    ana.save()
    assert browser.get("/").status_code == 302


def test_nor_does_it_for_a_user_of_the_provider(configure):
    configure(DEFAULT_ROLE="viewer")
    earlier, _ = arrive(**VERIFIED)
    ana, admin = User.objects.get(), sign_in("root", "admin")

    by_the_action(admin, ana)
    set_active(admin, ana, True)

    later, _ = arrive(**VERIFIED)
    assert [each.get("/").status_code for each in (earlier, later)] == [302, 200]


def test_another_edit_keeps_the_session():
    admin, browser = sign_in("root", "admin"), sign_in("ana", "viewer")
    page = admin.get(f"{USERS}{User.objects.get(username='ana').pk}/change/")
    send(admin, page, role="operator")
    assert browser.get("/admin/").status_code == 200
