"""A real server and agent in the test cluster, with a mirror of that cluster."""

from gpuledger.integrations.kubernetes.rbac import READ_RULES
from tests.kubernetes.acting import CORDON_NODES, EVICT, TAINT
from tests.kubernetes.driver import split_card_lines
from tests.nvml_stub import stub
from tests.story.processes import until
from tests.watching.site import Site

ACCOUNT = "mirror"
RULES = {"cordon": [CORDON_NODES, TAINT], "stop": [EVICT]}


class MirroredSite(Site):
    def __init__(self, cluster, *rights):
        """The mirror has those rights, and its token has the least that they need."""
        super().__init__(cluster.box, agent=False)
        self._cluster, self._api, self._rights = cluster, cluster.api, rights
        cluster.start_driver()
        stub.append(self.cards, *split_card_lines())
        self.join()
        access = {"url": self._api.url, "ca_certificate": self._api.ca, "token": self.new_token()}
        self.post("/mirrors", {"name": "prod", "kind": "kubernetes", "may": rights, **access})
        self.wait_for_mirror("ok")

    def new_token(self):
        rules = [*READ_RULES, *(rule for right in self._rights for rule in RULES[right])]
        return self._api.token(ACCOUNT, rules)

    def wait_for_mirror(self, state):
        def mirror():
            return self.get("/mirrors/prod")

        return until(lambda: (found := mirror())["state"] == state and found, mirror)

    def describe(self):
        return f"\n{self._cluster.describe()}\n{self.get('/mirrors/prod')}\n{super().describe()}"

    def break_card(self, label):
        """Has the card fall off the bus, as far as its Xid goes."""
        stub.append(self.cards, f"[gpu {label}]", "xids = 79")
