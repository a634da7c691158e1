import gc
import json
import tracemalloc

from scheduling.caching import MIB, cached


def test_a_cache_answers_from_memory_until_its_bytes_run_out():
    asked = []

    @cached(1, len)
    def length(text):
        asked.append(text[0])
        return len(text)

    a, b, c = (letter * (MIB // 3) for letter in "abc")
    assert [length(text) for text in (a, b, a, c, c, a)] == [MIB // 3] * 6
    assert asked == ["a", "b", "c", "a"]


def test_previews_of_large_jobs_leave_little_behind(api):
    api.add_node()

    def preview(at):
        rule = {"LTarget": "${device.model}", "Operand": "set_contains_any"}
        device = {"Name": "gpu", "Constraints": [rule | {"RTarget": f"{at}{'x' * 9000}"}]}
        task = {"Name": "t", "Driver": "docker", "Resources": {"Devices": [device]}}
        rule = {"LTarget": "${node.class}", "Operand": "!="}
        rules = [rule | {"RTarget": f"{at}-{each}{'y' * 9000}"} for each in range(90)]
        job = {"ID": "j", "Constraints": rules, "TaskGroups": [{"Name": "g", "Tasks": [task]}]}
        assert not api.post("/jobs/plan", json.dumps(job))["fits"]

    preview(0)
    tracemalloc.start()
    try:
        for at in range(1, 100):
            preview(at)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 40 * MIB
    finally:
        tracemalloc.stop()
