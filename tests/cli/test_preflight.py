"""Mistakes that end the command before Ray starts."""

import shutil
import socket
import subprocess
import sys

import pytest

from exserve.cli.console import Progress, stdout
from exserve.cli.preflight import preflight, prepare_app
from exserve.cli.settings import Flags, Settings
from exserve.config import AppConfig
from exserve.errors import ConfigError, ModelLoadError
from tests.cli.commands import ROOT, exserve_serve, write_config
from tests.support.serving import free_port


def refusal(folder, *arguments):
    with exserve_serve(folder, "--port", free_port(), *arguments) as command:
        line = command.failure()
        assert "Ray: starting" not in command.stdout
        return line


def test_nothing_heavy_is_imported_before_the_checks():
    code = "import sys, exserve.cli.main, exserve.cli.serve; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"ray", "torch", "transformers"} & set(modules)


def test_a_missing_model(tmp_path):
    assert "there is no folder" in refusal(tmp_path, tmp_path / "absent")


def test_a_missing_config_file(tmp_path):
    assert "absent.yaml: No such file" in refusal(tmp_path, tmp_path / "absent.yaml")


def test_a_truncated_model(tmp_path, tiny_folder):
    (weights,) = shutil.copytree(tiny_folder, tmp_path / "model").glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert weights.name in refusal(tmp_path, weights.parent)


def test_heads_that_the_ranks_do_not_divide(tmp_path, tiny_folder):
    assert "2 attention heads: use 2" in refusal(tmp_path, tiny_folder, "--tensor-parallel", "3")


def test_settings_that_the_checkpoint_rules_out(tiny_folder):
    model = str(tiny_folder)
    for settings, cause in [
        ({"activation_bits": 8}, "the weights are not quantized"),
        ({"speculation": {"method": "eagle3", "draft_model": model}}, "no EAGLE-3 head"),
    ]:
        app = AppConfig.parse({"models": {"m": {"model": model, **settings}}})
        with pytest.raises(ModelLoadError, match=cause):
            prepare_app(app, Progress(stdout), {})


def test_a_busy_port(tmp_path, tiny_folder):
    # Serve itself would share this port without a word.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal(tmp_path, tiny_folder, "--port", port)


def test_a_port_that_another_command_is_about_to_open(tiny_folder):
    settings = Flags(port=free_port()).override(Settings.for_model(str(tiny_folder)))
    preflight(settings, Progress(stdout))
    with pytest.raises(ConfigError, match="is in use"):
        preflight(settings, Progress(stdout))


def test_a_missing_certificate(tiny_folder):
    http = {"port": free_port(), "ssl_certfile": "absent.pem", "ssl_keyfile": "absent.key"}
    settings = Settings.parse({"app": Settings.for_model(str(tiny_folder)).app, "http": http})
    with pytest.raises(ConfigError, match="ssl_"):
        preflight(settings, Progress(stdout))


@pytest.mark.parametrize(
    ("model", "ingress", "cause"),
    [
        ({}, {"api_key_file": "absent.txt"}, "api_key_file: cannot be read"),
        ({}, {"api_key": "web:"}, "a name and no key"),
        ({"chat_template": "absent.jinja"}, {}, "nor a readable text file"),
    ],
)
def test_keys_and_templates_are_read_before_any_model(tmp_path, model, ingress, cause):
    models = {"m": {"model": str(tmp_path / "absent"), **model}}
    assert cause in refusal(tmp_path, write_config(tmp_path / "c.yaml", models, ingress=ingress))


def test_half_a_chat_template_is_named(tmp_path, tiny_folder):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ mess")
    assert "chat_template.jinja is not valid Jinja" in refusal(tmp_path, str(folder))


def test_cuda_without_a_gpu(tmp_path, tiny_folder):
    config = write_config(tmp_path / "c.yaml", {"m": {"model": str(tiny_folder), "device": "cuda"}})
    assert "no GPU was found" in refusal(tmp_path, config)


@pytest.mark.parametrize(("command", "flag"), [("serve", "--port"), ("doctor", "--cache-tokens")])
@pytest.mark.parametrize(("value", "status"), [("many", 2), ("0", 1)])
def test_a_flag_of_the_wrong_kind_is_a_usage_error(tiny_folder, command, flag, value, status):
    argv = [sys.executable, "-m", "exserve", command, tiny_folder, flag, value]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status
    assert done.stderr.startswith(f"exserve: {flag}: ")


def test_an_address_where_no_ray_answers(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"no Ray answers at {address}" in refusal(tmp_path, "--address", address)
