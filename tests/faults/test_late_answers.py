"""Answers that were held up, and so are applied together."""

from inventory.polling import poller
from tests.polled import PolledNode, container


def test_a_change_is_judged_though_the_next_answer_in_its_wave_shows_nothing_new(api, monkeypatch):
    node = PolledNode(gpus=1)
    job = api.submit("train")
    running = container("c1", job, access=node.uuids)
    node.poll(running)
    api.finish(job)
    node.poll(running)

    wave = []
    with monkeypatch.context() as patch:
        patch.setattr(poller, "apply_answers", wave.extend)
        node.poll()
        node.poll()
    poller.apply_answers(wave)
    assert api.job(job)["state"] == "complete"


def test_a_verdict_that_ran_out_while_answers_were_late_comes_back(api, clock):
    node = PolledNode(gpus=1)
    job = api.submit("train")
    running = container("c1", job, access=node.uuids)
    first = node.send()
    clock(seconds=28)
    second = node.send()
    clock(seconds=4)
    node.poll(running, sent=first)  # too old by now to verify anything
    node.poll(running, sent=second)
    assert api.job(job)["allocations"][0]["verdict"] == "verified"
