"""What format 2 did not have. Never rewrite the files under `formats/`."""

import shutil
from pathlib import Path

from support import assert_agree

import fedsim


def test_a_private_run_goes_on_with_the_noise_of_its_stored_key():
    shutil.copytree(Path(__file__).parent / "formats/3", ".", dirs_exist_ok=True)
    fedsim.resume("secret-noise", quiet=True)
    assert_agree("secret-noise", "finished/secret-noise")
