"""Small Nomad job files for tests of the server."""


def nomad_job(name, *, gpus=1, pin=(), tasks=("main",), count=1, type="service", extra=""):
    """`tasks` are names, each asking for `gpus`; one named "sidecar" asks for none."""
    blocks = "".join(_task(task, 0 if task == "sidecar" else gpus, pin) for task in tasks)
    return f"""job "{name}" {{
  type = "{type}"
  {extra}
  group "work" {{
    count = {count}
{blocks}  }}
}}
"""


def _task(name, gpus, pin):
    allow_list = f"""constraint {{
            attribute = "${{device.ids}}"
            operator  = "set_contains"
            value     = "{",".join(pin)}"
          }}"""
    device = f"""device "nvidia/gpu" {{
          count = {gpus}
          {allow_list if pin else ""}
        }}"""
    return f"""    task "{name}" {{
      driver = "docker"
      config {{ image = "cuda" }}
      env {{ API_KEY = "a-job-secret" }}
      resources {{
        {device if gpus else ""}
      }}
    }}
"""
