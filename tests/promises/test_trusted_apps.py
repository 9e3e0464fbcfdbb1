"""A device goes on trusting the app whose digest a release listed in its bundle."""

import shutil
from pathlib import Path

import pytest
from support import invoke

from fedsim.runtimes.superlink.apps import App

IN_THE_RELEASES = {
    "bundle": "e647fc1e3b8e846547c4f710b5bf259f13c2c10584d47dcf93244ead23722a56",
    "table-bundle": "7c939619692d868bf6da4602748862009d2a567c329d27899a6ad16e6c5cd080",
}


@pytest.mark.parametrize("kind", ["bundle", "table-bundle"])
@pytest.mark.parametrize("release", ["1", "2"])
def test_a_server_goes_on_offering_the_app_of_its_bundle(release, kind):
    where = ["--server=localhost:9092", "--devices=a,b", "--out=out"]
    assert invoke("deploy", "init", "demo", *where).exit_code == 0
    stored = Path(__file__).parent / "formats" / release / kind
    shutil.copytree(stored, "out/server", dirs_exist_ok=True)
    assert App.read(Path("out/server/app")).digest == IN_THE_RELEASES[kind]

    def is_another_app(*words):
        submitted = invoke("deploy", "submit", "out/server", "--detach", *words)
        assert submitted.exit_code == 0, submitted.stderr
        return "not the bundles' own app" in submitted.stderr

    assert not is_another_app("--name=same")
    assert is_another_app("--name=other", "--set=strategy.penalty=2")
