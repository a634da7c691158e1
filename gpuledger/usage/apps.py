from django.apps import AppConfig


class UsageConfig(AppConfig):
    name = "gpuledger.usage"

    def ready(self) -> None:
        from gpuledger.usage import card_fractions, cards, observed_periods
        from inventory.signals import gpus_changing, nodes_changed, nodes_observed

        gpus_changing.connect(cards.on_gpus_changing)
        gpus_changing.connect(card_fractions.on_gpus_changing)
        gpus_changing.connect(observed_periods.on_gpus_changing)
        nodes_changed.connect(observed_periods.on_nodes_changed)
        nodes_observed.connect(observed_periods.on_nodes_observed)
