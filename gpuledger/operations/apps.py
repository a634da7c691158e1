from typing import Any

from celery import signals
from django.apps import AppConfig
from django.conf import settings

from gpuledger import database


class OperationsConfig(AppConfig):
    name = "gpuledger.operations"

    def ready(self) -> None:
        from audit.trail import write_begun
        from gpuledger.operations.clock.steps import on_write_begun

        write_begun.connect(on_write_begun)
        signals.celeryd_init.connect(_prepare_worker)


def _prepare_worker(**signal: Any) -> None:
    if not settings.EMBEDDED:  # an embedded installation refuses a separate worker
        database.make_ready()
