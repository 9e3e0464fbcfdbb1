"""Many devices in one process, for loading a server: `light_devices.py BUNDLE...`.

Each is a thread with its own token, key and TLS connection, and runs the real connection code.
Only training is left out: one real device answers the first message of each kind, and all send
copies of that reply under their own client numbers.
"""

import sys
import threading
from dataclasses import replace
from pathlib import Path

from flwr.app import Message, RecordDict

from fedsim.deploy.addresses import Address
from fedsim.deploy.device import stay_connected
from fedsim.deploy.device_app import Device
from fedsim.deploy.proxy import raise_limit_of_open_files
from fedsim.federation import messages
from fedsim.runtimes.superlink import enrolment
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.runtimes.superlink.presence import NodeReport

bundles = [DeviceBundle(Path(folder)) for folder in sys.argv[1:]]
real, templates, lock = Device(bundles[0], None), {}, threading.Lock()
REPORT = NodeReport(version=enrolment.versions())


class LightDevice:
    def report(self):
        return REPORT

    def seconds_left(self):
        return 3600

    def handle(self, message):
        kind, content = message.metadata.message_type, message.content
        if enrolment.RECORD in content:
            self.enrolment = {name: content[name] for name in (enrolment.RECORD, "versions")}
        if kind not in templates:
            with lock:
                content.update(self.enrolment)
                templates[kind] = templates.get(kind) or real.handle(message).content
        reply = RecordDict(dict(templates[kind]))
        if kind.startswith(messages.TRAIN):
            clients = messages.Assignment.from_content(content).clients
            reply.update(replace(messages.Report.from_content(reply), clients=clients).to_content())
            reply["tokens"] = content["tokens"]
        return Message(reply, reply_to=message)


sys.setswitchinterval(1)  # or a thousand threads would spend their time asking for the GIL
raise_limit_of_open_files(len(bundles))
address = Address.parse(bundles[0].settings().server)
for bundle in bundles:
    threading.Thread(target=stay_connected, args=(bundle, address, LightDevice())).start()
