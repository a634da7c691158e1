"""The OpenAPI document.

django-ninja lists the routes and their declared parameters. msgspec describes the bodies and
replies, and the rest comes from each view's docstring and annotations.
"""

import inspect
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from ninja import NinjaAPI
from ninja.operation import Operation

from gpuledger.api.annotations import About, Raw
from gpuledger.api.checks import Declared, View
from gpuledger.api.http import MAX_SMALL_BODY, Error
from gpuledger.api.openapi import outside
from gpuledger.api.openapi.glossary import PARAMETERS, SECURITY_SCHEMES, STATUSES

Json = dict[str, Any]
JSON = "application/json"


class DocumentedAPI(NinjaAPI):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._view_by_operation_id: dict[str, View] = {}

    def get_openapi_operation_id(self, operation: Operation) -> str:
        """django-ninja calls this for each route while it makes its own document."""
        view = operation.view_func
        id = f"{view.__module__.rpartition('.')[2]}_{view.__name__}"
        self._view_by_operation_id[id] = view
        return id

    def document(self, path_prefix: str) -> Json:
        outline, builder = dict(self.get_openapi_schema(path_prefix=path_prefix)), _Builder()
        for path, methods in outline["paths"].items():
            for method, listed in methods.items():
                view = self._view_by_operation_id[listed["operationId"]]
                methods[method] = builder.operation(method, path, listed, view)
        schemas = outline["components"]["schemas"] | builder.resolve_schemas()
        return outline | {
            "paths": outline["paths"] | outside.PATHS,
            "components": {"schemas": schemas, "securitySchemes": SECURITY_SCHEMES},
        }


class _Builder:
    """Describes operations, leaving a placeholder for each schema until all of them are known."""

    def __init__(self) -> None:
        self._placeholders: list[tuple[object, Json]] = []

    def operation(self, method: str, path: str, listed: Json, view: View) -> Json:
        """`listed` is what django-ninja says about the operation."""
        declared = Declared(view)
        about, takes = declared.about, declared.takes
        summary, _, rest = (inspect.getdoc(view) or "").partition("\n\n")
        role = f"Needs the `{about.needs}` role." if about.needs else ""
        return {
            "operationId": listed["operationId"],
            "tags": listed.get("tags"),
            "summary": summary.removesuffix("."),
            "description": f"{rest}\n\n{role}".strip(),
            "x-role": about.needs and str(about.needs),
            "security": [{scheme: []} for scheme in about.security],
            "parameters": list(self._parameters(listed["parameters"], declared)),
            **({"requestBody": self._body(takes)} if takes else {}),
            "responses": self._responses(method, path, about, declared.gives),
        }

    def resolve_schemas(self) -> Json:
        """Fills in the placeholders, and returns the named schemas that they refer to.

        msgspec is given all the types at once, so that each gets a single, unique name.
        """
        shapes = [shape for shape, _ in self._placeholders]
        schemas, named = msgspec.json.schema_components(
            shapes, ref_template="#/components/schemas/{name}"
        )
        for (_, placeholder), schema in zip(self._placeholders, schemas, strict=True):
            placeholder.update(schema)
        return named

    def _schema(self, shape: object, **keywords: object) -> Json:
        """A placeholder, which `resolve_schemas` fills in."""
        self._placeholders.append((shape, keywords))
        return keywords

    def _parameters(self, listed: list[Json], declared: Declared) -> Iterator[Json]:
        read_by_view = [
            {
                "in": "query",
                "name": field.encode_name,
                "schema": self._schema(field.type, **_default(field)),
            }
            for field in declared.own_fields
        ]
        for parameter in (*listed, *read_by_view):
            _drop_null(parameter["schema"])
            yield parameter | {"description": PARAMETERS.get(parameter["name"], "")}

    def _body(self, shape: Any) -> Json:
        if not isinstance(raw := get_args(shape)[1] if get_args(shape) else None, Raw):
            # An empty body is read as {}.
            fields = msgspec.inspect.type_info(shape).fields  # type: ignore[attr-defined]
            return {
                "description": f"At most {MAX_SMALL_BODY:,} bytes.",
                "required": any(field.required for field in fields),
                "content": {JSON: {"schema": self._schema(shape)}},
            }
        content: Json = {"text/plain": {"schema": {"type": "string"}, "example": raw.example}}
        if raw.json_shapes:
            schema = {"anyOf": [self._schema(each) for each in raw.json_shapes]}
            content[JSON] = {"schema": schema, "example": msgspec.json.decode(raw.example)}
        description = f"{raw.description} At most {raw.max_bytes:,} bytes."
        return {"description": description, "required": True, "content": content}

    def _responses(self, method: str, path: str, about: About, gives: object) -> Json:
        statuses = {401, 403, 422, 503, *about.errors}
        if method != "get":
            statuses |= {404, 409}
        elif "{" in path:
            statuses.add(404)
        content = {status: self._error(about.errors.get(status, Error)) for status in statuses}
        files: Json = {media: {} for media in about.media}
        content[200] = {JSON: {"schema": self._schema(gives)}} if gives else files
        return {
            str(status): {"description": STATUSES[status], "content": content[status]}
            for status in sorted(content)
        }

    def _error(self, shape: object) -> Json:
        usual = self._schema(Error)
        return {
            JSON: {"schema": usual if shape is Error else {"anyOf": [self._schema(shape), usual]}}
        }


def _default(field: msgspec.structs.FieldInfo) -> Json:
    return {} if field.default in (msgspec.NODEFAULT, msgspec.UNSET) else {"default": field.default}


def _drop_null(schema: Json) -> None:
    """A query string has no null, so an optional parameter is simply left out."""
    if "anyOf" in schema:
        [kind] = [each for each in schema.pop("anyOf") if each != {"type": "null"}]
        schema.update(kind)
