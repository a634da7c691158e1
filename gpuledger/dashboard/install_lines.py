"""Shell lines that fetch the agent's file from a server that has proved who it is."""

from shlex import quote

from django.conf import settings

from gpuledger.agent_file import NAME
from gpuledger.up.address import bracketed
from gpuledger_agent.transport import Endpoint
from gpuledger_agent.wire import SERVER_IDENTITY
from inventory.enrolment.authority import authority

_OWN_TOKEN = "${GPULEDGER_TOKEN:?}"


def node_line(server: Endpoint, token: str = "") -> str:
    """The line that installs the agent. It ends in a function's name, so flags can be appended."""
    sudo = '$([ "$(id -u)" = 0 ] || echo sudo)'
    install = f'python3 -I "$d/{NAME}" install --server {quote(server.url)} --token - "$@"'
    return _line("gpuledger_install", server, token, f'echo "$t" | {sudo} {install}')


def client_line(server: Endpoint) -> str:
    return _line("gpuledger_get", server, "", f'install -D "$d/{NAME}" ~/.local/bin/gpuledger')


def _line(name: str, server: Endpoint, token: str, last_step: str) -> str:
    # The token goes through pipes, as `ps` shows arguments and sudo logs variables.
    steps = [
        f"t={quote(token) if token else _OWN_TOKEN}",
        "d=$(mktemp -d)",
        "trap 'rm -r \"$d\"' EXIT",
        *_download(server),
        last_step,
    ]
    return f"{name}() ({' && '.join(steps)}); {name}"


def _download(server: Endpoint) -> list[str]:
    flags = f"-fgsS --retry 3 --noproxy '*' -H @- -o \"$d/{NAME}\""
    curl = f'echo "Authorization: Bearer $t" | curl {flags}'
    path = f"{server.prefix}/api/v1/agent.pyz"
    where = f"{bracketed(server.host)}:{server.port}"
    if not (server.is_secure and settings.PRIVATE_HTTPS):
        scheme = "https" if server.is_secure else "http"
        return [f"{curl} {quote(f'{scheme}://{where}{path}')}"]
    # No public issuer signs for this name, and the private certificate always bears it.
    pem = " ".join(map(quote, authority().certificate_pem.splitlines()))
    target = f"--connect-to {quote(f'::{where}')} {quote(f'https://{SERVER_IDENTITY}{path}')}"
    return [f"printf '%s\\n' {pem} > \"$d/ca\"", f'{curl} --cacert "$d/ca" {target}']
