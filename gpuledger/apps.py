from importlib import import_module

from django.apps import AppConfig


class SiteConfig(AppConfig):
    name = "gpuledger"

    def ready(self) -> None:
        # Tasks sent from the web process need the configured app too.
        import_module("gpuledger.celery")
