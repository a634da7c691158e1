import pytest

from gpuledger_agent.errors import AgentError
from gpuledger_agent.poll_server import listen
from gpuledger_agent.wire import Labels, PollReply


@pytest.fixture
def joined(start):
    """The state of an agent that joined and has stopped."""
    agent = start(labels=Labels(pool="train"))
    agent.close()
    return agent.state


def test_a_restart_needs_no_options_and_no_server(joined, start, registrar):
    registrar.close()
    assert start(server="", token="", name="", port=None).state == joined
    assert registrar.poll() == PollReply("test")


@pytest.mark.parametrize(("action", "status"), [("healthz", 502), ("enrol", 401)])
def test_a_restart_survives_a_dead_server_or_token(
    joined, start, registrar, caplog, action, status
):
    registrar.answers[action] = [(status, {"detail": "No."})]
    assert start().state == joined
    assert registrar.poll() == PollReply("test")
    assert "Carrying on" in caplog.text


def test_a_restart_with_a_token_keeps_the_key_and_tells_the_new_address(joined, start, registrar):
    start(advertise="localhost")
    enrolment = registrar.enrolments[-1]
    assert (enrolment.ticket, enrolment.advertise) == (joined.credentials.ticket, "localhost")


def test_a_new_address_that_the_server_did_not_hear_of_is_an_error(joined, start, registrar):
    with pytest.raises(AgentError, match="Add --token"):
        start(token="", advertise="localhost")
    registrar.answers["enrol"] = [(401, {"detail": "That token was revoked."})]
    with pytest.raises(AgentError, match="revoked"):
        start(advertise="localhost")
    assert start(token="").state == joined


def test_a_taken_port_is_left_for_another_only_with_a_token(joined, start, registrar, cleanup):
    cleanup(listen("127.0.0.1", joined.port))
    with pytest.raises(AgentError, match=f"Cannot listen on port {joined.port}"):
        start(token="")
    with pytest.raises(AgentError, match=f"Cannot listen on port {joined.port}"):
        start(port=joined.port)
    assert start().state.port == registrar.enrolments[-1].port != joined.port


def test_a_retired_node_joins_afresh(joined, start, registrar):
    registrar.answers["enrol"] = [(410, {"detail": "Retired."})]
    state = start(name="").state
    assert state.credentials.private_key != joined.credentials.private_key
    assert (state.name, registrar.enrolments[-1].labels) == ("n1", Labels(pool="train"))
    assert registrar.poll() == PollReply("test")


def test_an_enrolment_whose_answer_was_lost_is_finished_with_the_same_key(start, registrar):
    registrar.answers["enrol"] = [(504, "")]
    with pytest.raises(AgentError, match="status 504"):
        start()
    with pytest.raises(AgentError, match="no finished enrolment"):
        start(token="")
    registrar.answers["join"] = [(409, {"detail": "That name is taken."})]
    assert start().state.is_enrolled


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"name": "n2"}, "joined as n1.*retire n1.*agent.json"),
        ({"token": "secret." + "0" * 64}, "token is from another server.*agent.json"),
    ],
)
def test_another_name_or_server_says_what_to_do(joined, start, options, advice):
    with pytest.raises(AgentError, match=advice):
        start(**options)


def test_changed_labels_are_not_ignored_in_silence(joined, start, caplog):
    start(labels=Labels(pool="serve"))
    assert "count only when a node joins" in caplog.text


def test_two_agents_cannot_share_a_state_folder(start):
    start()
    with pytest.raises(AgentError, match="Another agent is running"):
        start()


def test_damaged_state_is_not_overwritten(joined, start, tmp_path):
    (tmp_path / "state/agent.json").write_text("{}")
    with pytest.raises(AgentError, match=r"Cannot read .*agent\.json"):
        start()
