"""A device goes on trusting the app whose digest a release listed in its bundle."""

from pathlib import Path

from support import invoke

DEMO_IN_FORMAT_1 = "e647fc1e3b8e846547c4f710b5bf259f13c2c10584d47dcf93244ead23722a56"


def test_the_demos_app_keeps_its_digest():
    where = ["--server=localhost:9092", "--devices=a,b", "--out=out"]
    assert invoke("deploy", "init", "demo", *where).exit_code == 0
    assert DEMO_IN_FORMAT_1 in Path("out/devices/a/trusted-apps.txt").read_text()
