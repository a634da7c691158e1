from django.apps import AppConfig


class SchedulingConfig(AppConfig):
    name = "scheduling"

    def ready(self) -> None:
        from inventory.polling.uuid_conflicts import nodes_merged
        from inventory.signals import nodes_changed, nodes_observed, process_memory_changed
        from scheduling.acting import clusters, slurm
        from scheduling.acting.removals import follow_merge
        from scheduling.receivers import on_nodes_changed, on_nodes_observed
        from scheduling.verification.triggers import on_process_memory_changed

        clusters.register(slurm.clusters)
        nodes_changed.connect(on_nodes_changed)
        nodes_merged.connect(follow_merge)
        nodes_observed.connect(on_nodes_observed)
        process_memory_changed.connect(on_process_memory_changed)
