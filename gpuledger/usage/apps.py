from django.apps import AppConfig


class UsageConfig(AppConfig):
    name = "gpuledger.usage"

    def ready(self) -> None:
        from gpuledger.usage import cards, shares, watches
        from inventory.signals import gpus_changing, nodes_changed, nodes_observed

        gpus_changing.connect(cards.on_gpus_changing)
        gpus_changing.connect(shares.on_gpus_changing)
        gpus_changing.connect(watches.on_gpus_changing)
        nodes_changed.connect(watches.on_nodes_changed)
        nodes_observed.connect(watches.on_nodes_observed)
