"""What `--reload` makes of each edit. `tests/slow/startup/test_reload.py` has a real Ray."""

import shutil

import pytest

from exserve.cli import preflight
from exserve.cli.console import Progress, stdout
from exserve.cli.reload import Reloader
from exserve.cli.settings import Flags, read_config_file
from tests.cli.commands import write_config
from tests.engine.lora.writing import write_adapter


class Watched:
    """A config file under a `Reloader`, and in place of its `Launch`, what that was told."""

    def __init__(self, path, models):
        self.path, self.updates, self.errors = write_config(path, models), [], {}
        self.ingresses, self.ingress_failure, self.is_loading = [], "", False
        self.num_status_reads = 0
        flags, progress = Flags(max_seq_len=256), Progress(stdout)
        written = flags.override(read_config_file(path))
        self.first = preflight.prepare_app(written.app, progress, {})
        self.reloader = Reloader(
            path, flags, self, progress, written=written, running=self.first, is_private=True
        )

    def update(self, app):
        self.updates.append(app.models)
        self.ingresses.append(app.ingress)

    def deployments(self):
        self.num_status_reads += 1
        return {}

    def ingress_error(self, deployments):
        return self.ingress_failure

    def load_errors(self, deployments, names):
        if self.is_loading:
            return None
        return {name: self.errors[name] for name in names if name in self.errors}

    def edit(self, ingress=None, **models):
        write_config(self.path, models, ingress=ingress)
        for _ in range(3):
            self.reloader.poll()


@pytest.fixture
def model(tiny_folder):
    return {"model": str(tiny_folder), "device": "cpu"}


@pytest.fixture
def watched(model, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "count_local_cores", lambda: 16)
    return Watched(tmp_path / "c.yaml", {"a": model})


@pytest.fixture
def from_file(tmp_path):
    (keys := tmp_path / "keys").write_text("two")
    return {"api_key_file": str(keys)}


def test_a_new_model_or_more_replicas_take_no_cores_from_a_running_one(watched, model):
    first = watched.first.models["a"]
    watched.edit(a=model, b=model)
    watched.edit(a=model | {"replicas": 3})
    added, scaled = watched.updates
    assert added["a"] == first
    assert (added["b"].ray_actor_options["num_cpus"], added["b"].max_seq_len) == (6, 256)
    assert dict(scaled["a"]) == dict(first) | {"replicas": 3}


def test_an_adapter_is_checked_and_leaves_its_model_s_folder_and_cores_alone(
    watched, model, tiny_folder, tmp_path, capfd
):
    good = str(write_adapter(tmp_path / "good", tiny_folder))
    watched.edit(a=model | {"adapters": {"x": good}}, b=model)
    watched.edit(a=model | {"adapters": {"x": good, "y": str(tmp_path)}})
    watched.edit(a=model | {"adapters": {"y": good}})
    first = watched.first.models["a"]
    assert [dict(each["a"]) for each in watched.updates] == [
        dict(first) | {"adapters": {name: good}} for name in "xy"
    ]
    assert "not reloaded: cannot load the adapter 'y'" in capfd.readouterr().err


def test_a_file_that_is_still_being_saved_or_says_the_same_is_not_applied(watched, model):
    write_config(watched.path, {"half": model})
    watched.reloader.poll()
    watched.edit(a=model)
    assert watched.updates == []


def test_a_missing_file_or_model_is_reported_once_and_the_next_edit_applies(
    watched, model, tiny_folder, tmp_path, capfd
):
    damaged = shutil.copytree(tiny_folder, tmp_path / "damaged")
    (damaged / "config.json").write_text("{")
    watched.edit(a=model, b={"model": str(damaged)})
    watched.path.unlink()
    for _ in range(3):
        watched.reloader.poll()
    assert watched.updates == []
    assert capfd.readouterr().err.count("not reloaded") == 2
    watched.edit(b=model)
    assert list(map(list, watched.updates)) == [["b"]]


def test_a_poll_during_an_update_reads_serve_s_status_once(watched, model):
    watched.is_loading = True
    watched.edit(a=model, b=model)
    before = watched.num_status_reads
    watched.reloader.poll()
    assert (len(watched.updates), watched.num_status_reads - before) == (1, 1)


def test_only_the_models_that_cannot_load_are_undone(watched, model):
    watched.errors = {"a": "no memory", "c": "no memory"}
    watched.edit(a=model | {"cache_tokens": 4096}, b=model, c=model)
    tried, undone = watched.updates
    assert undone == {"a": watched.first.models["a"], "b": tried["b"]}


def test_the_old_model_comes_back_if_its_only_successor_cannot_load(watched, model):
    watched.errors = {"b": "no memory"}
    watched.edit(b=model)
    assert watched.updates[-1] == watched.first.models


def test_an_ingress_that_cannot_start_is_undone_and_the_models_edits_hold(
    watched, model, from_file, capfd
):
    watched.ingress_failure = "no such file"
    watched.edit(from_file, a=model, b=model)
    tried, undone = watched.updates
    assert (list(undone), undone) == (["a", "b"], tried)
    assert watched.ingresses[-1] == watched.first.ingress
    out, err = capfd.readouterr()
    assert "Reloaded" not in out
    assert err.count("cannot start: no such file; the server still has no API key") == 1

    watched.ingress_failure = ""
    watched.edit(a=model)
    assert "Reloaded" in capfd.readouterr().out


def test_undoing_the_ingress_keeps_a_key_that_came_while_a_model_loads(watched, model, from_file):
    watched.is_loading = True
    watched.edit({"api_key": "one"}, a=model, b=model)
    watched.ingress_failure = "no such file"
    watched.edit(from_file, a=model, b=model)
    keyed, _, undone = watched.ingresses
    assert undone == keyed
    assert undone.requires_key


def test_an_ingress_that_fails_with_no_edit_of_its_own_is_reported(watched, model, capfd):
    watched.ingress_failure = "no such file"
    watched.edit(a=model, b=model)
    out, err = capfd.readouterr()
    assert (len(watched.updates), "Reloaded" in out) == (1, False)
    assert err.count("cannot start the ingress: no such file") == 1
