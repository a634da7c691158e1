import secrets
from hashlib import sha256

from accounts.models import Team, Token, User
from accounts.roles import Actor, Role
from audit import bulk, trail
from audit.refusals import Conflict, Invalid
from gpuledger_agent.wire import PIN_SEPARATOR

MAX_NAME = 200
AUDITED_USER_FIELDS = ("username", "role", "team_id", "is_active", "email")


def check_name(name: str, what: str) -> None:
    if not (0 < len(name.strip()) == len(name) <= MAX_NAME and name.isprintable()):
        raise Invalid(
            f"A {what}'s name is 1 to {MAX_NAME} printable characters, with no space at either end."
        )


def _digest(token: str) -> str:
    secret, _, _pin = token.partition(PIN_SEPARATOR)
    return sha256(secret.encode()).hexdigest()


def actor_for_token(token: str) -> Actor | None:
    live = "SELECT name, role, team_id FROM accounts_token WHERE digest = %s AND revoked_at IS NULL"
    for name, role, team in bulk.fetch(live, _digest(token)):
        return Actor(f"token:{name}", role, team or "")
    return None


@trail.writing()
def create_token(*, name: str, role: str, team: str = "", ca_pin: str, actor: Actor) -> str:
    """Returns the token, which cannot be read again. One that can join a node ends in the pin."""
    actor.require(Role.ADMIN)
    check_name(name, "token")
    if team:
        ensure_team(name=team, actor=actor)
    secret = f"gl_{secrets.token_hex(24)}"
    Token.objects.create(
        name=name, role=role, team_id=team or None, digest=_digest(secret), created_at=trail.now()
    )
    trail.record(
        "token.created",
        f"Token {name} was created, with the {role} role",
        actor=actor.name,
        team=team,
        after={"name": name, "role": role},
    )
    return f"{secret}{PIN_SEPARATOR}{ca_pin}" if Actor(name, role).can(Role.AGENT) else secret


@trail.writing()
def revoke_token(*, token: Token, actor: Actor) -> None:
    actor.require(Role.ADMIN)
    if Token.objects.filter(pk=token.pk, revoked_at=None).update(revoked_at=trail.now()):
        trail.record("token.revoked", f"Token {token.name} was revoked", actor=actor.name)


@trail.writing()
def ensure_team(*, name: str, actor: Actor) -> None:
    """A team exists from the first time that it is named."""
    check_name(name, "team")
    _, created = Team.objects.get_or_create(name=name)
    if created:
        trail.record("team.created", f"Team {name} was created", actor=actor.name, team=name)


@trail.writing()
def set_quota(*, team: str, gpus: int | None, actor: Actor) -> None:
    actor.require(Role.OPERATOR)
    ensure_team(name=team, actor=actor)
    before = Team.objects.get(name=team).gpu_quota
    if before != gpus:
        Team.objects.filter(name=team).update(gpu_quota=gpus)
        trail.record(
            "team.quota_changed",
            f"Team {team} may hold {'any number of' if gpus is None else gpus} GPUs",
            actor=actor.name,
            team=team,
            before={"gpu_quota": before},
            after={"gpu_quota": gpus},
        )


@trail.writing()
def save_user(*, user: User, actor: Actor) -> None:
    actor.require(Role.ADMIN)
    if user.actor.name == actor.name and not (user.is_active and user.actor.can(Role.ADMIN)):
        raise Conflict("That would lock you out of this page. Ask another admin to do it.")
    stored = User.objects.filter(pk=user.pk).first()
    user.save()
    record_user(user=user, stored=stored, actor=actor)


@trail.writing()
def record_user(*, user: User, stored: User | None, actor: Actor) -> None:
    """The trail says that a password changed, and no more."""
    before, after = trail.differences(_audited(stored) if stored else {}, _audited(user))
    if stored and stored.password != user.password:
        after["password"] = "changed"
    if after:
        verb = "edited" if stored else "created"
        trail.record(
            f"user.{verb}",
            f"User {user.username} was {verb}",
            actor=actor.name,
            before=before if stored else None,
            after=after,
        )


def change_password(*, user: User, password: str) -> None:
    """Anyone may change their own."""
    user.set_password(password)  # slow by design, so not under the lock
    with trail.writing():
        user.save(update_fields=["password"])
        record_password_change(username=user.username, actor=user.actor)


@trail.writing()
def record_password_change(*, username: str, actor: Actor) -> None:
    summary = f"User {username} was edited"
    trail.record("user.edited", summary, actor=actor.name, after={"password": "changed"})


def _audited(user: User) -> dict[str, object]:
    return {name: getattr(user, name) for name in AUDITED_USER_FIELDS}
