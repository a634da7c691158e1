"""Which team a name stands for."""

from django.db.models import F

from accounts.models import FormerTeam, Team


def team_names() -> list[str]:
    return list(Team.objects.order_by("name").values_list("name", flat=True))


def teams_by_name() -> dict[str, str]:
    """Each team's present name, by that and by its former ones."""
    former = FormerTeam.objects.values_list("name", "team")
    return dict(former.union(Team.objects.annotate(team=F("name")).values_list("name", "team")))


def team_names_ever() -> list[str]:
    """For questions about the past, which keeps the names that teams had then."""
    return sorted(teams_by_name())


def as_stored(name: str) -> str:
    """For a filter: the spelling of a team's name, present or former, that was meant."""
    alike = [each for each in team_names_ever() if each.casefold() == name.casefold()]
    return name if name in alike or not alike else alike[0]


def find_team(name: str) -> str:
    """The team that has or had this name, in any case; empty if none has.

    Of stored teams that differ only in case, a third spelling gets the one with a quota.
    """
    if Team.objects.filter(name=name).exists():
        return name
    teams = teams_by_name()
    if name in teams:
        return teams[name]
    alike = [each for each in teams if each.casefold() == name.casefold()]
    limited = set(Team.objects.exclude(gpu_quota=None).values_list("name", flat=True))
    alike.sort(key=lambda each: (teams[each] != each, teams[each] not in limited, each))
    return teams[alike[0]] if alike else ""
