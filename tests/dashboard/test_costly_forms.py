from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from scheduling.verification import reports
from tests.dashboard.browser import sign_in, text_of


def test_an_upload_is_held_to_the_size_of_any_other_form(db):
    upload = SimpleUploadedFile("large", b"x" * 3 * 2**20)
    assert "too large" in text_of(Client().post("/login", {"file": upload}), 400)


def test_a_report_is_read_only_for_someone_who_may_send_it(api, monkeypatch):
    api.add_node()
    [allocation] = api.submit("train", team="vision")["allocations"]
    read = []
    monkeypatch.setattr(reports, "read_report", lambda text, node: read.append(text))
    page = sign_in("reader", "viewer").post(f"/allocations/{allocation['id']}", {"text": "long"})
    assert "reader" in page.context["form"].non_field_errors()[0]
    assert read == []
