from django.apps import AppConfig


class NomadConfig(AppConfig):
    name = "gpuledger.integrations.nomad"

    def ready(self) -> None:
        from gpuledger.integrations.nomad.nodes import follow_merge
        from inventory.polling.uuid_conflicts import nodes_merged

        nodes_merged.connect(follow_merge)
