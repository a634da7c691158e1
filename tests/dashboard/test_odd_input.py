import pytest

from inventory.models import Node
from tests.dashboard.browser import sign_in


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/gpus?q=" + "x" * 60_000, 422),
        ("/gpus?q=" + "%25" * 5_000, 200),
        ("/audit?since=0001-01-01T00:00:00%2B23:59", 200),
        ("/findings/" + "9" * 5_000, 404),
        ("/admin/audit/event/?at__year=99999", 400),
        ("/admin/scheduling/job/?source__contains=secret", 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_odd_address_is_no_server_error(db, path, status):
    assert sign_in("root", "admin").get(path).status_code == status


@pytest.mark.parametrize("meta", ['{"a": "\\ud800"}', "[" * 50_000, "9" * 5_000], ids=len)
def test_odd_meta_is_an_error_on_the_form(api, meta):
    api.add_node()
    page = sign_in("ops", "operator").post("/admin/inventory/node/n1/change/", {"meta": meta})
    assert "Give an object whose values are text" in page.text
    assert Node.objects.get().meta == {}
