import configparser
import shlex
import subprocess

import pytest

from harness.programs import find_program
from tests.support.programs import Project

SHOP_SOURCE = "import sendoff\napp = sendoff.App()\n"


@pytest.fixture
def systemd_analyze():
    return find_program("systemd-analyze", install="`apt install systemd`")


def parse_service_section(unit):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(unit)
    return parser["Service"]


def test_unit_is_valid_with_special_characters_in_its_directory(systemd_analyze, tmp_path):
    with Project(tmp_path / "my 100% $shop") as project:
        project.write_file("shop.py", SHOP_SOURCE)
        options = ["--queues", "mail,a b%n$X", "--grace", "60", "--processes", "2"]
        unit = project.run_sendoff("systemd", "shop:app", *options, check=True).stdout
    (path := tmp_path / "shop.service").write_text(unit)
    result = subprocess.run([systemd_analyze, "verify", path], capture_output=True, text=True)
    assert (result.returncode, "shop.service" in result.stderr) == (0, False), result.stderr
    settings = parse_service_section(unit)
    assert settings["WorkingDirectory"] == str(project.directory).replace("%", "%%")
    assert "--queues=mail,a b%%n$$X" in shlex.split(settings["ExecStart"])
    assert (settings["Restart"], settings["TimeoutStopSec"]) == ("always", "70")


def test_units_command_runs_the_worker_and_holds_no_password(project):
    project.write_file(
        "shop.py", SHOP_SOURCE + "app.task(lambda: print('ran'), name='t').enqueue()"
    )
    project.write_file("other.py", SHOP_SOURCE)
    command = parse_service_section(project.run_sendoff("systemd", "shop:app", check=True).stdout)[
        "ExecStart"
    ]
    assert "ran" in project.run_python(*shlex.split(command)[1:], "--drain").stdout

    project.use_store("postgresql://shop:hunter2@127.0.0.1:1/shop")
    unit = project.run_sendoff("systemd", "other:app", check=True).stdout
    assert "hunter2" not in unit
    assert parse_service_section(unit)["EnvironmentFile"] == "/etc/sendoff/other.env"


def test_wrong_target_prints_no_unit(project):
    result = project.run_sendoff("systemd", "nowhere:app")
    assert (result.returncode, result.stdout) == (1, "")
    assert 'no module "nowhere"' in result.stderr
