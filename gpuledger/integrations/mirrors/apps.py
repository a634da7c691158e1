from django.apps import AppConfig


class MirrorsConfig(AppConfig):
    name = "gpuledger.integrations.mirrors"
    label = "nomad"  # names its tables and its pages in the admin
    verbose_name = "Other schedulers"

    def ready(self) -> None:
        from gpuledger.integrations.mirrors.acting import find_clusters
        from gpuledger.integrations.mirrors.nodes import follow_merge
        from inventory.polling.uuid_conflicts import nodes_merged
        from scheduling.acting import clusters

        nodes_merged.connect(follow_merge)
        clusters.register(find_clusters)
