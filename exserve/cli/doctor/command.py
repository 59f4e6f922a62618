"""`exserve doctor`: inspect the machine and the models, and print the findings."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict

from exserve.cli.console import Progress, note, stderr, write
from exserve.cli.doctor.machine import Machine, inspect_machine
from exserve.cli.doctor.software import Finding, judge_software
from exserve.cli.settings import Flags, read_target
from exserve.config import AppConfig
from exserve.errors import ConfigError, ModelLoadError

_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "problem": "bold red"}


def examine(target: str | None, flags: Flags, *, as_json: bool) -> bool:
    """Return whether there is no problem."""
    app = None if target is None else flags.override(read_target(target)).app
    with Progress(stderr) as progress:
        if stderr.is_interactive:
            progress.enter("Doctor", "looking")
        machine = inspect_machine()
        if target is None or app is None:
            findings = list(judge_software(machine))
        else:
            findings = _judge_all(machine, app, _serve_command(target, flags))
    if as_json:
        write(json.dumps({"findings": [each._asdict() for each in findings]}, indent=2) + "\n")
    else:
        _print(findings)
    return not any(each.level == "problem" for each in findings)


def _judge_all(machine: Machine, app: AppConfig, serve_command: str) -> list[Finding]:
    usable = machine.versions.keys() - machine.import_errors.keys()
    if lacking := {"torch", "ray", *(["triton"] if machine.torch.gpus else [])} - usable:
        text = f"not checked: that takes a working {' and '.join(sorted(lacking))}"
        return [*judge_software(machine), Finding("warning", "model", text)]

    # Only now: these import torch, which may be the very thing that is broken.
    from exserve.cli.doctor.chat import judge_chat
    from exserve.cli.doctor.fit import Case, judge_fit
    from exserve.cli.doctor.weights import inspect_weights
    from exserve.cli.preflight import check_gpus
    from exserve.engine.frontend.model_files import read_adapters

    findings: list[Finding] = []
    needed: set[str] = set()
    for name, config in app.models.items():
        try:
            weights = inspect_weights(config.model)
            draft_model = config.speculation and config.speculation.draft_model
            draft = inspect_weights(draft_model) if draft_model else None
        except ModelLoadError as error:
            findings.append(Finding("problem", "model", f"{name}: {error}"))
            continue
        if weights.free_disk is None:
            findings.append(judge_chat(name, config, weights.checkpoint.folder))
        try:
            adapters = read_adapters(config, weights.checkpoint)
        except ModelLoadError as error:
            findings.append(Finding("problem", "adapter", f"{name}: {error}"))
            adapters = ()
        case = Case(name, config, weights, draft, machine, serve_command, adapters)
        findings += judge_fit(case)
        needed |= case.needed_libraries
    try:
        check_gpus(app, len(machine.torch.gpus))
    except ConfigError as error:
        findings.append(Finding("problem", "replicas", str(error)))
    return [*judge_software(machine, needed), *findings]


def _serve_command(target: str, flags: Flags) -> str:
    """The command to which a finding appends flags. A later flag overrides an earlier one."""
    given = [(name, value) for name, value in asdict(flags).items() if name != "adapter"]
    given += [("adapter", pair) for pair in flags.adapter or ()]
    words = [_spell(name.replace("_", "-"), value) for name, value in given if value is not None]
    return shlex.join(["exserve", "serve", target, *words])


def _spell(flag: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _print(findings: Sequence[Finding]) -> None:
    for level, subject, text, command in findings:
        note((f"{level:8}", _STYLES[level]), (f"{subject:11}", "bold"), text)
        if command:
            note(f"{'':19}", ("$ ", "dim"), (command, "cyan"))
    count = sum(each.level == "problem" for each in findings)
    note()
    note(("No problems." if not count else f"{count} problem{'s' * (count > 1)}.", "bold"))
