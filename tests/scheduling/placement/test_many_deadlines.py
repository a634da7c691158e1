from audit.models import Event
from scheduling.lifecycle import deadlines


def test_jobs_that_are_due_together_end_in_writes_of_their_own(api, clock):
    api.add_node(gpus=4)
    for at in range(2):
        api.submit(f"running-{at}", count=2, time_limit="1m")
        api.submit(f"waiting-{at}", gpus=8, start_within="1m")
    clock(minutes=2)
    deadlines.enforce_deadlines()
    times = Event.objects.filter(kind="job.failed").values_list("at", flat=True)
    assert len(times) == len(set(times)) == 4
