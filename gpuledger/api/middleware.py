from collections.abc import Callable

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse

from gpuledger.api.http import reply

MAX_URL = 16_384  # SQLite fails on a search for text much longer than this.
View = Callable[[HttpRequest], HttpResponse]


def clear_refusals(get_response: View) -> View:
    """Refuses malformed requests before any view runs, with the API's JSON error body."""

    def respond(request: HttpRequest) -> HttpResponse:
        # PostgreSQL fails on a NUL even in a look-up, and no stored text contains a NUL.
        if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
            return reply({"detail": "The URL has a NUL character in it."}, 422)
        if len(request.path) + len(request.META.get("QUERY_STRING", "")) > MAX_URL:
            return reply({"detail": f"The URL is over {MAX_URL:,} characters long."}, 422)
        # Django limits a form's fields, but would store files of any size. No page takes a file.
        if request.content_type == "multipart/form-data" and _is_large_form(request):
            raise RequestDataTooBig("A form exceeded settings.DATA_UPLOAD_MAX_MEMORY_SIZE.")
        response = get_response(request)
        if response.status_code == 405 and request.path.startswith("/api/"):
            allowed = ", ".join(sorted(response["Allow"].split(", ")))
            response = reply({"detail": f"This path takes {allowed}, not {request.method}."}, 405)
            response["Allow"] = allowed
        return response

    return respond


def _is_large_form(request: HttpRequest) -> bool:
    length = str(request.META.get("CONTENT_LENGTH", ""))
    is_large = length.isdecimal() and float(length) > settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    return is_large and not request.path.startswith("/api/")
