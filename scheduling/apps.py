from django.apps import AppConfig


class SchedulingConfig(AppConfig):
    name = "scheduling"

    def ready(self) -> None:
        from inventory.signals import nodes_changed
        from scheduling.receivers import on_nodes_changed

        nodes_changed.connect(on_nodes_changed)
