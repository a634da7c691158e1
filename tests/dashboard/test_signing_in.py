import pytest

from accounts.models import User
from gpuledger.dashboard.urls import urlpatterns
from tests.dashboard.browser import PASSWORD, last_event, send, sign_in, text_of

pytestmark = pytest.mark.django_db
PRIVATE = [f"/{each.pattern}" for each in urlpatterns if each.name not in ("login", "logout")]


@pytest.mark.parametrize("path", [*PRIVATE, "/admin/", "/admin/login/", "/admin/inventory/gpu/"])
def test_an_anonymous_visitor_is_sent_to_the_one_sign_in_page(client, path):
    response = client.get(path, follow=True)
    assert response.wsgi_request.path == "/login"


def test_signing_in_leads_back_to_the_admin_page_that_was_wanted(client):
    User.objects.create_user("ops", password=PASSWORD, role="operator")
    page = client.get("/admin/inventory/gpu/", follow=True)
    response = send(client, page, username="ops", password=PASSWORD)
    assert response.wsgi_request.path == "/admin/inventory/gpu/"


def test_a_wrong_password_signs_nobody_in(client):
    User.objects.create_user("ops", password=PASSWORD)
    response = client.post("/login", {"username": "ops", "password": "wrong"})
    assert "Please enter a correct username and password" in text_of(response)
    assert client.get("/").status_code == 302


def test_signing_out_ends_the_session(operator):
    assert operator.post("/logout").url == "/login"
    assert operator.get("/").status_code == 302


def test_anyone_can_change_their_own_password_and_the_trail_says_so():
    viewer, new = sign_in("reader", "viewer"), "a longer phrase"
    page = viewer.get("/password")
    response = send(viewer, page, old_password=PASSWORD, new_password1=new, new_password2=new)
    assert "Your password was changed" in text_of(response)
    assert User.objects.get().check_password(new)
    event = last_event("user.edited")
    assert (event.actor, event.after) == ("user:reader", '{"password":"changed"}')


@pytest.mark.parametrize("path", ["/login", "/", "/audit", "/nowhere", "/admin/inventory/gpu/"])
def test_every_page_of_a_demo_says_that_it_is_simulated(operator, settings, path):
    assert "Simulated" not in operator.get(path).text
    settings.SIMULATED = True
    assert "Simulated fleet." in operator.get(path).text
