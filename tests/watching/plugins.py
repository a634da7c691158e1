"""Device plugins for a kubelet and for a Nomad client. Both protocols are gRPC; the few messages
are encoded here by field number, so that nothing needs compiling.

    python plugins.py kubelet FOLDER RESOURCE DEVICES    DEVICES is JSON: {id: device file}
    python plugins.py nomad FOLDER MODEL DEVICES         with "" for a file, it passes none
"""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


def message(*fields):
    """Each field is (number, value); a value is a small integer, text or a message."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += bytes([number << 3, value])
        else:
            value = value.encode() if isinstance(value, str) else value
            length = len(value)
            size = [length] if length < 128 else [length % 128 + 128, length // 128]
            encoded += bytes([number << 3 | 2, *size]) + value
    return encoded


def serve(path, services):
    server = grpc.server(ThreadPoolExecutor(8))
    for name, methods in services.items():
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    server.add_insecure_port(f"unix:{path}")
    server.start()
    return server


def answer(reply):
    return grpc.unary_unary_rpc_method_handler(lambda request, context: reply(request))


def announce(reply):
    def stream(request, context):
        yield reply
        threading.Event().wait()

    return grpc.unary_stream_rpc_method_handler(stream)


def reservation(devices, request):
    """The variable and the device files, which both protocols number alike."""
    chosen = [id for id in devices if id.encode() in request]
    visible = ",".join(id.partition("::")[0] for id in chosen)
    files = {devices[id] for id in chosen} - {""}
    return message(
        (1, message((1, "NVIDIA_VISIBLE_DEVICES"), (2, visible))),
        *((3, message((1, f"/dev/{os.path.basename(f)}"), (2, f), (3, "rw"))) for f in files),
    )


def for_kubelet(folder, resource, devices):
    socket = f"{resource.rpartition('/')[2]}.sock"
    listing = message(*((1, message((1, id), (2, "Healthy"))) for id in devices))
    methods = {
        "GetDevicePluginOptions": answer(lambda request: b""),
        "ListAndWatch": announce(listing),
        "Allocate": answer(lambda request: message((1, reservation(devices, request)))),
    }
    server = serve(f"{folder}/{socket}", {"v1beta1.DevicePlugin": methods})
    with grpc.insecure_channel(f"unix:{folder}/kubelet.sock") as channel:
        register = channel.unary_unary("/v1beta1.Registration/Register")
        register(message((1, "v1beta1"), (2, socket), (3, resource)), wait_for_ready=True)
    return server


def for_nomad(folder, model, devices):
    socket = f"{folder}/plugin-{os.getpid()}.sock"
    cards = ((4, message((1, id), (2, 1))) for id in devices)
    group = message((1, "nvidia"), (2, "gpu"), (3, model), *cards)
    about = message((1, 3), (2, "v0.1.0"), (3, "1.0.0"), (4, "nvidia-gpu"))
    base = {"PluginInfo": about, "ConfigSchema": b"", "SetConfig": b""}
    services = {
        "hashicorp.nomad.plugins.base.proto.BasePlugin": {
            name: answer(lambda request, reply=reply: reply) for name, reply in base.items()
        },
        "hashicorp.nomad.plugins.device.DevicePlugin": {
            "Fingerprint": announce(message((1, group))),
            "Stats": announce(b""),
            "Reserve": answer(lambda request: message((1, reservation(devices, request)))),
        },
        "plugin.GRPCController": {"Shutdown": answer(lambda request: os._exit(0))},
    }
    server = serve(socket, services)
    with open("/proc/self/comm", "w") as name:
        name.write("nomad-device-nvidia")  # as the real one, a compiled program, is listed
    print(f"1|2|unix|{socket}|grpc", flush=True)
    return server


if __name__ == "__main__":
    kind, *arguments, devices = sys.argv[1:]
    start = {"kubelet": for_kubelet, "nomad": for_nomad}[kind]
    start(*arguments, json.loads(devices)).wait_for_termination()
