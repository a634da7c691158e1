"""Times the pages on a made-up fleet: python -m tests.dashboard.measure [NODES]"""

import json
import os
import statistics
import sys
import time

import django

MODELS = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA L4")


def fill(nodes):
    """Nodes of 8 GPUs, 70% of them held, with a queue and some drift. Returns pages to time."""
    from audit import trail
    from tests.api_client import Api, gpu_uuid, listing, node

    api = Api("ops", "operator")
    fleet = [node(f"n{at}", 8, MODELS[at % 3]) for at in range(nodes)]
    with trail.writing():
        api.post("/nodes", json.dumps({"nodes": fleet}))
        jobs = [api.submit(f"j{at}", gpus=2 ** (at % 4), count=10) for at in range(nodes * 3 // 20)]
        for at in range(20):
            api.submit(f"waiting-{at}", gpus=9 + at)
        for job in jobs[:6]:
            api.report(job, listing(gpu_uuid("stray")))
    held = jobs[0]["allocations"][0]
    return [
        *("/", "/nodes", "/gpus", "/gpus?q=ab1", "/gpus?status=free", "/jobs", "/findings"),
        *("/audit", f"/nodes/{held['node']}", f"/gpus/{held['gpus'][0]}", f"/jobs/{held['job']}"),
        *(f"/allocations/{held['id']}", "/findings/1", "/admin/inventory/gpu/"),
    ]


def seconds(client, path):
    start = time.perf_counter()
    assert client.get(path).status_code == 200
    return time.perf_counter() - start


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"  # a throwaway data folder
    django.setup()
    from django.conf import settings
    from django.core.management import call_command

    from tests.dashboard.browser import sign_in

    settings.ALLOWED_HOSTS = ["testserver"]
    call_command("migrate", verbosity=0)
    paths = fill(int(sys.argv[1]) if sys.argv[1:] else 1000)
    client = sign_in("ops", "operator")
    for path in paths:
        print(f"{statistics.median(seconds(client, path) for _ in range(9)) * 1000:6.0f} ms {path}")


if __name__ == "__main__":
    main()
