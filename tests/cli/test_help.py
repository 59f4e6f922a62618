"""--help is quick because of what it leaves unimported."""

import subprocess
import sys

import pytest

from exserve.cli.settings import Flags, read_one_model
from tests.cli.commands import ROOT
from tests.cli.foreign import exserve
from tests.cli.test_project import PROJECT

COMMANDS = ["serve", "batch", "chat", "status", "bench", "quality", "doctor"]
TYPER_AND_RICH = """
annotated_doc annotated_types attr click pydantic pydantic_core pygments rich shellingham typer
typing_extensions typing_inspection
"""
ASK_ALL = """
import sys
before = set(sys.modules)
from exserve.cli.main import app
for arguments in [["--version"], ["--help"], *([name, "--help"] for name in sys.argv[1:])]:
    assert app(arguments, standalone_mode=False) == 0
names = {name for name in sys.modules.keys() - before if getattr(sys.modules[name], "__file__", 0)}
print(*names, file=sys.stderr)
"""


def test_help_imports_only_light_libraries():
    command = [sys.executable, "-c", ASK_ALL, *COMMANDS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    modules = {name for name in done.stderr.split() if not name.startswith("_")}
    libraries = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    assert libraries - set(TYPER_AND_RICH.split()) == {"exserve"}
    assert not modules & {"exserve.config", "exserve.request"}  # Their schemas are slow to build.
    assert all(f"{name} [OPTIONS]" in done.stdout for name in COMMANDS)


def test_the_version_is_the_project_s():
    assert exserve("--version").stdout == f"exserve {PROJECT['project']['version']}\n"


def flags_of(name):
    from typer.main import get_command

    from exserve.cli.main import app

    options = (each.opts[0] for each in get_command(app).commands[name].params)
    return {option for option in options if option.startswith("--")}


def test_serve_has_every_flag():
    assert {f"--{name.replace('_', '-')}" for name in Flags.__annotations__} <= flags_of("serve")


@pytest.mark.parametrize(
    ("switch", "value"), [("--deterministic", True), ("--no-deterministic", False), (None, None)]
)
def test_flags_reach_the_model_and_the_command_that_doctor_suggests(monkeypatch, switch, value):
    from exserve.cli.doctor import command
    from exserve.cli.main import app

    given, words = [], ["m", "--activation-bits=16", *filter(None, [switch])]
    monkeypatch.setattr(command, "examine", lambda _, flags, as_json: not given.append(flags))
    app(["doctor", *words], standalone_mode=False)
    assert given == [Flags(activation_bits="16", deterministic=value)]
    config = read_one_model("org/m", given[0])
    assert (config.activation_bits, config.deterministic) == (16, bool(value))
    assert command._serve_command("m", given[0]).split() == ["exserve", "serve", *words]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_documented(name):
    manual = (ROOT / "docs/cli.md").read_text()
    assert [flag for flag in flags_of(name) if f"`{flag}" not in manual] == []
