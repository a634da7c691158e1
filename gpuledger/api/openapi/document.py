"""django-ninja lists the routes and their declared parameters; msgspec describes the shapes."""

import inspect
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from ninja import NinjaAPI
from ninja.openapi.schema import REF_TEMPLATE, OpenAPISchema
from ninja.operation import Operation

from gpuledger.api import agents, auth, report_urls
from gpuledger.api.annotations import About, Raw
from gpuledger.api.checks import Declared
from gpuledger.api.http import MAX_SMALL_BODY, Error
from gpuledger.api.openapi import outside
from gpuledger.api.openapi.glossary import PARAMETERS, SECURITY_SCHEMES, STATUSES

Json = dict[str, Any]
JSON = "application/json"
SCHEMES = {
    auth.anyone: "token",
    auth.reader: "token",
    agents.enrolled_node: "ticket",
    report_urls.reporter: "key",
}


class Document(OpenAPISchema):
    def __init__(self, api: NinjaAPI, path_prefix: str) -> None:
        self._wanted: list[tuple[object, Json]] = []
        super().__init__(api, path_prefix)

    def get_paths(self) -> Json:
        return super().get_paths() | outside.PATHS

    def operation_details(self, operation: Operation) -> Json:
        view = operation.view_func
        declared = Declared(view)
        about, takes = declared.about, declared.takes
        summary, _, rest = (inspect.getdoc(view) or "").partition("\n\n")
        role = f"Needs the `{about.needs}` role." if about.needs else ""
        return {
            "operationId": f"{view.__module__.rpartition('.')[2]}_{view.__name__}",
            "tags": operation.tags,
            "summary": summary.removesuffix("."),
            "description": f"{rest}\n\n{role}".strip(),
            "x-role": about.needs and str(about.needs),
            "security": [{SCHEMES[each]: []} for each in operation.auth_callbacks],
            "parameters": list(self._parameters(operation, declared)),
            **({"requestBody": self._body(takes)} if takes else {}),
            "responses": self._responses(operation, about, declared.gives),
        }

    def get_components(self) -> Json:
        """Every shape is described here at once, so that each has one name."""
        shapes = [shape for shape, _ in self._wanted]
        schemas, named = msgspec.json.schema_components(
            shapes, ref_template=REF_TEMPLATE.format(model="{name}")
        )
        for (_, place), schema in zip(self._wanted, schemas, strict=True):
            place.update(schema)
        return {"schemas": self.schemas | named, "securitySchemes": SECURITY_SCHEMES}

    def _schema(self, shape: object, **keywords: object) -> Json:
        """To be filled in by `get_components`."""
        self._wanted.append((shape, keywords))
        return keywords

    def _parameters(self, operation: Operation, declared: Declared) -> Iterator[Json]:
        by_hand = [
            {
                "in": "query",
                "name": field.encode_name,
                "schema": self._schema(field.type, **_default(field)),
            }
            for field in declared.own_fields
        ]
        for parameter in (*self.operation_parameters(operation), *by_hand):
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

    def _responses(self, operation: Operation, about: About, gives: object) -> Json:
        statuses = {401, 403, 422, 503, *about.errors}
        if operation.methods != ["GET"]:
            statuses |= {404, 409}
        elif "{" in operation.path:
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
    """A query cannot say null. It leaves the parameter out."""
    if "anyOf" in schema:
        [kind] = [each for each in schema.pop("anyOf") if each != {"type": "null"}]
        schema.update(kind)
