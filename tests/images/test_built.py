"""Both images are built with buildah, and do real work as their Compose files would have them."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import yaml
from deployments import free_port, until
from support import REPOSITORY, assert_agree, blobs, invoke, sets, write_reviews

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("images")]

USER = "1000:1000"  # of the bundles that root writes
SERVER, DEVICES = Path("out/server"), [Path("out/devices/a"), Path("out/devices/b")]
HOSPITALS = """
rounds = 3
data = { name = "table", path = "patients.parquet", target = "ill" }
model = { name = "network.py:Network", metrics = ["auc"] }
client = { batch_size = 50, lr = 0.5 }
server = { secure_aggregation = true }
privacy = { unit = "sample", noise_multiplier = 1.0 }
"""
NETWORK = """
from torch import nn

class Network(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
"""


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


class Image:
    def __init__(self, role, temporary):
        self.temporary = temporary
        name = f"localhost/fedsim-{role}:test"
        self.settings = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        self.container = buildah("from", "--pull-never", name)
        for volume in self.settings["Volumes"]:
            # Unlike Docker, buildah puts an image's declared volumes over those that it is given.
            buildah("config", f"--volume={volume}-", self.container)

    def command(self, volumes, *arguments):
        """Each has an empty /tmp, as a container has at every start."""
        (scratch := self.temporary.mktemp("container")).chmod(0o1777)
        volumes = [*volumes, f"{scratch}:/tmp"]
        options = ["--isolation=chroot", "--cap-drop=ALL", *(f"--volume={v}" for v in volumes)]
        return ["buildah", "run", *options, self.container, "--", *map(str, arguments)]

    def run(self, volumes, *arguments):
        command = self.command(volumes, *arguments)
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run_here(self, *arguments):
        subprocess.run(["chown", "-R", USER, "."], check=True)
        return self.run([f"{Path.cwd()}:/bundle"], *arguments)

    @contextmanager
    def serving(self, bundle, *more):
        """The image's own command, on this machine's network. It logs to NAME.log."""
        arguments = *self.settings["Entrypoint"], *self.settings["Cmd"], *more
        command, log = self.command(volumes_of(bundle), *arguments), Path(f"{bundle.name}.log")
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                yield
                assert process.poll() is None
            finally:
                process.terminate()
                print(log.read_text())

    def is_healthy(self, bundle):
        _, check = self.settings["Healthcheck"]["Test"]
        command = self.command(volumes_of(bundle), "sh", "-c", check)
        return subprocess.run(command, capture_output=True).returncode == 0


def volumes_of(bundle):
    (service,) = yaml.safe_load((bundle / "compose.yaml").read_text())["services"].values()
    return [f"{bundle.resolve()}{volume.removeprefix('.')}" for volume in service["volumes"]]


@pytest.fixture(scope="module")
def images(is_offline, tmp_path_factory):
    if os.getuid() or not (shutil.which("buildah") and shutil.which("debootstrap")):
        pytest.skip("building the images needs root, buildah and debootstrap")
    build = subprocess.run([REPOSITORY / "docker/build.sh"], env=os.environ | {"TAG": "test"})
    if build.returncode and is_offline:
        pytest.skip("the images' packages need a network: run `make images` with one first")
    build.check_returncode()
    built = {role: Image(role, tmp_path_factory) for role in ("server", "device")}
    yield built
    buildah("rm", *(image.container for image in built.values()))


def initialise(scenario, *options):
    where = f"--server=localhost:{free_port()}", "--devices=a,b", "--out=out"
    result = invoke("deploy", "init", scenario, *where, *options)
    assert result.exit_code == 0, result.stderr


@contextmanager
def fleet(images):
    """Starts the bundles in out/. Yields a way to run `fedsim deploy` on the server."""
    subprocess.run(["chown", "-R", USER, "out"], check=True)
    with ExitStack() as stack:
        stack.enter_context(images["server"].serving(SERVER, "--listen=127.0.0.1"))
        until(lambda: images["server"].is_healthy(SERVER))
        assert not images["device"].is_healthy(DEVICES[0])
        for device in DEVICES:
            stack.enter_context(images["device"].serving(device))
        until(lambda: all(map(images["device"].is_healthy, DEVICES)))
        yield partial(images["server"].run, volumes_of(SERVER), "fedsim", "deploy")


@pytest.mark.parametrize("role", ["server", "device"])
def test_an_image_has_the_cpu_build_and_is_not_roots(images, role):
    program = "import os, torch; print(os.getuid(), os.getgid(), torch.version.cuda)"
    assert images[role].run([], "python", "-c", program).split() == ["1000", "1000", "None"]


def test_the_device_image_is_under_1300_megabytes(images):
    root = buildah("mount", images["device"].container)
    assert int(subprocess.check_output(["du", "--summarize", "--bytes", root]).split()[0]) < 1.3e9


def test_containers_train_the_demo_as_simulated_and_a_revoked_one_stays_stopped(images, run):
    keys = {"rounds": 3, "partition.clients": 2}
    initialise("demo", *sets(keys))
    with fleet(images) as deploy:
        deploy("submit", ".", "--name=job")
        deploy("revoke", ".", "b")
        until(lambda: "stays stopped" in Path("b.log").read_text())
    assert_agree(SERVER / "runs/job", run(keys, "demo").folder)


def test_an_owner_approves_an_app_from_a_container(images):
    initialise("demo", "--set=rounds=1")
    with fleet(images) as deploy:
        deploy("submit", ".", "--name=job", "--set=strategy.name=fedavg", "--detach")
        until((SERVER / "runs/job/error.txt").exists)
        for device in DEVICES:
            volumes = [*volumes_of(device), f"{device.resolve()}:/owner"]
            changes = images["device"].run(
                volumes, "fedsim", "deploy", "approve", "/owner", "--yes"
            )
            assert "fedavg" in changes
        assert "completed" in deploy("resume", "runs/job")


def test_containers_train_privately_on_parquet_files_and_a_device_predicts(images):
    inputs, labels = blobs(900, classes=2)
    columns = dict(zip("vwxyz", inputs.numpy().T, strict=True))
    table = pyarrow.table(columns | {"ill": [("no", "yes")[label] for label in labels]})
    pyarrow.parquet.write_table(table[:300], "patients.parquet")
    Path("study.toml").write_text(HOSPITALS)
    Path("network.py").write_text(NETWORK)
    initialise("study.toml")
    pyarrow.parquet.write_table(table[300:600], "out/devices/a/data/patients.parquet")
    pyarrow.parquet.write_table(table[600:], "out/devices/b/data/patients.parquet")
    with fleet(images) as deploy:
        deploy("submit", ".", "--name=job")
        until((DEVICES[0] / "state/models/job").exists)
    folder = SERVER / "runs/job"
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["test_auc"] > 0.9
    assert summary["epsilon"] > 0

    new = "data/new.csv"
    pyarrow.csv.write_csv(table[:20].drop("ill"), DEVICES[0] / new)
    predict = "fedsim", "predict", "state/models/job", new
    predicted = images["device"].run(volumes_of(DEVICES[0]), *predict)
    pattern = r"(?m)^(?:.*,)?(yes|no),"
    expected = re.findall(
        pattern, invoke("predict", folder, DEVICES[0] / new, "--trust-code").stdout
    )
    assert len(expected) == 20
    assert re.findall(pattern, predicted) == expected


def test_a_device_summarises_texts_and_deep_images(images):
    write_reviews(Path("reviews.csv"))
    Path("texts.toml").write_text('data = { name = "text", path = "reviews.csv" }')
    for number, pixels in enumerate(np.random.default_rng(0).integers(2**16, size=(40, 8, 8, 3))):
        file = Path(f"scans/{'ab'[number % 2]}/{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(imagecodecs.png_encode(pixels.astype(np.uint16)))
    Path("scans.toml").write_text('data = { name = "folder", path = "scans" }')
    for name in ("texts", "scans"):
        command = "deploy", "summarise", f"{name}.toml"
        images["device"].run_here("fedsim", *command, "--out=inside.json")
        invoke(*command, "--out=outside.json")
        inside, outside = Path("inside.json"), Path("outside.json")
        assert json.loads(inside.read_text()) == json.loads(outside.read_text())
        inside.unlink()
        outside.unlink()


@pytest.mark.parametrize(
    "keys",
    [
        {"runtime.backend": "compiled"},
        {"runtime.backend": "loop", "model.name": "cnn"},
    ],
    ids=lambda keys: keys["runtime.backend"],
)
def test_the_trimmed_libraries_compute_what_the_whole_ones_do(images, run, keys):
    keys = keys | {"rounds": 2}
    images["server"].run_here("fedsim", "run", "demo", *sets(keys), "--out=inside")
    assert_agree("inside", run(keys, "demo").folder)
