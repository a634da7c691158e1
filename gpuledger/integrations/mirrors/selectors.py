from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_common.errors import NotFound


def get_mirror(name: str) -> Mirror:
    if mirror := Mirror.objects.filter(name=name).first():
        return mirror
    raise NotFound(f"There is no mirror named {name}.")


def troubled_mirrors() -> list[Mirror]:
    """The mirrors with a `problem` or `warnings`, for the home page."""
    return [each for each in Mirror.objects.order_by("name") if each.problem or each.warnings]
