"""The descriptions of /healthz and /metrics, which are plain Django views outside /api/v1."""

from gpuledger.api.openapi.glossary import STATUSES

_TEXT = {"type": "string"}
_ERROR = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
_HEALTH = {
    "application/json": {
        "schema": {
            "type": "object",
            "properties": {"status": _TEXT, "ca_certificate": _TEXT},
            "required": ["status"],
        }
    }
}
_HEALTHZ = {
    "operationId": "healthz",
    "tags": ["Server"],
    "summary": "Show whether the server is ready",
    "description": "Anonymous. A joining agent checks `ca_certificate` against its token's pin.",
    "security": [],
    "parameters": [],
    "responses": {
        "200": {"description": "It is ready", "content": _HEALTH},
        "503": {"description": "It is not", "content": _HEALTH},
    },
}
_METRICS = {
    "operationId": "metrics",
    "tags": ["Server"],
    "summary": "Show metrics for Prometheus",
    "description": "Needs the `viewer` role.",
    "security": [{"token": []}],
    "parameters": [
        {
            "in": "query",
            "name": "gpus",
            "description": "Include the series that have a line for each GPU",
            "schema": {"type": "boolean", "default": True},
        }
    ],
    "responses": {
        "200": {"description": STATUSES[200], "content": {"text/plain": {"schema": _TEXT}}},
        **{
            str(status): {"description": STATUSES[status], "content": _ERROR}
            for status in (401, 403, 422, 503)
        },
    },
}
PATHS = {"/healthz": {"get": _HEALTHZ}, "/metrics": {"get": _METRICS}}
