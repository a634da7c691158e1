from django.db import models

from gpuledger.integrations.mirrors.models.mirrors import Mirror


class CachedObject(models.Model):
    """What a mirror keeps of a Kubernetes object, since a watch tells only of changes."""

    mirror = models.ForeignKey(Mirror, related_name="+", on_delete=models.CASCADE, db_index=False)
    resource = models.CharField(max_length=20, help_text="Such as pods")
    key = models.CharField(max_length=510)
    node = models.CharField(max_length=253, blank=True, help_text="As Kubernetes names it")
    object_json = models.TextField()
    warning = models.TextField(blank=True, help_text="Why the ledger leaves it out")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["mirror", "resource", "key"], name="one_cached_object")
        ]
        indexes = [
            models.Index(fields=["mirror", "resource", "node"], name="cached_object_on_node"),
            models.Index(
                fields=["mirror"], condition=~models.Q(warning=""), name="cached_object_warning"
            ),
        ]

    def __str__(self) -> str:
        return f"{self.resource}/{self.key}"
