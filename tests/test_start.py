"""start.py gives .venv the required Python, and chooses the installer and the torch build."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from filelock import FileLock

import start
from trainer.utils import bootstrap, installation


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A .venv with a file of the user's in it. Nothing is installed from the network."""
    directory = tmp_path / ".venv"
    venv.create(directory, symlinks=True)
    (directory / "user_file").touch()
    monkeypatch.setattr(start, "ENVIRONMENT", directory)
    monkeypatch.setattr(start, "PYTHON", str(directory / start.INTERPRETER))

    def run_offline(*command):
        if "venv" in command:
            subprocess.run([*command, "--without-pip"], check=True)

    monkeypatch.setattr(start, "run_or_exit", run_offline)
    monkeypatch.setattr(start, "run_command", lambda *command, **variables: False)
    return directory


def test_an_environment_of_the_required_version_is_kept(environment):
    start.install(with_tests=False)
    assert (environment / "user_file").exists()


def test_an_environment_of_an_earlier_release_is_recreated(environment):
    python = environment / start.INTERPRETER
    python.unlink()
    python.write_text("#!/bin/sh\necho Python 3.11.7\n")
    python.chmod(0o755)
    (environment / "installed").write_text("by an earlier release")
    start.install(with_tests=False)
    assert subprocess.check_output([python, "-c", "import sys; print(sys.version)"], text=True) == (
        sys.version + "\n"
    )
    assert not (environment / "user_file").exists()


def test_uv_gets_the_package_sources_of_pip():
    variables = start.get_uv_variables(
        ":env:.index-url='https://second.example/simple'\n"
        "global.index-url='https://first.example/simple'\n"
        "global.find-links='\\n/wheels\\n/more'\n"
        "global.timeout='60'\n"
    )
    assert variables["UV_INDEX_URL"] == "https://second.example/simple"
    assert variables["UV_FIND_LINKS"] == "/wheels,/more"


@pytest.fixture
def run_install(tmp_path, monkeypatch):
    """Return a function that installs on a mock Linux machine with no GPU and no settings.

    It returns the steps that ran, in order. Those in `failures` exit with an error.
    """
    for name in list(os.environ):
        if name.startswith("UV_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(start, "NVIDIA_DRIVER_PATHS", [tmp_path / "nvidiactl"])
    monkeypatch.setattr(start, "list_uv_config_paths", lambda environment: [tmp_path / "uv.toml"])
    monkeypatch.setattr(start, "ENVIRONMENT", tmp_path)
    monkeypatch.setattr(start, "has_required_version", lambda python: True)

    def install(pip_config="", failures=(), defers_torch=False):
        steps = []

        def mock_run(command, **options):
            if start.TORCH_CPU_INDEX in command:
                steps.append("probe")
                if "timeout" in failures:
                    raise subprocess.TimeoutExpired(command, options["timeout"])
            elif "--excludes" in command:
                steps.append(f"without {' '.join(Path(command[-1]).read_text().split())}")
            elif "--editable" in command:
                is_cpu_build = command[-2:] == ("--torch-backend", "cpu")
                steps.append("uv-cpu" if is_cpu_build else command[2])
            else:
                return subprocess.CompletedProcess(command, 0, pip_config)
            return subprocess.CompletedProcess(command, int(steps[-1] in failures))

        monkeypatch.setattr(subprocess, "run", mock_run)
        monkeypatch.setattr(start, "start_background_installation", lambda: steps.append("rest"))
        start.install(with_tests=False, defers_torch=defers_torch)
        return steps

    return install


@pytest.mark.parametrize(
    ("failures", "expected_steps"),
    [
        ([], ["probe", "uv-cpu"]),
        (["probe"], ["probe", "uv"]),
        (["timeout"], ["probe", "uv"]),
        (["uv-cpu"], ["probe", "uv-cpu", "uv"]),
        (["uv-cpu", "uv"], ["probe", "uv-cpu", "uv", "pip"]),
    ],
)
def test_the_cpu_index_falls_back_on_the_default_index_and_then_pip(
    failures, expected_steps, run_install
):
    assert run_install("global.cert='/ca.pem'", failures) == expected_steps


def test_the_app_starts_before_torch_is_installed(run_install, tmp_path):
    (tmp_path / "installed").write_text("by an earlier release")
    assert run_install(defers_torch=True) == ["without torch torchvision", "rest"]
    assert not (tmp_path / "installed").exists()
    assert run_install() == ["probe", "uv-cpu"]
    assert run_install(defers_torch=True) == []


@pytest.mark.parametrize("setting", ["cache-dir", "no-cache-dir", "root-user-action"])
def test_a_pip_setting_that_selects_no_package_does_not_prevent_uv(setting, run_install):
    assert run_install(f":env:.{setting}='1'") == ["probe", "uv-cpu"]


def test_nothing_is_deferred_without_uv(run_install):
    assert run_install("global.no-index='1'", defers_torch=True) == ["pip"]


@pytest.mark.parametrize("succeeds", [True, False])
def test_an_import_of_torch_waits_for_the_installer(succeeds, tmp_path):
    stamp_path = tmp_path / "installed"
    (tmp_path / "program.py").write_text("print(flush=True)\nimport torch\nprint(torch.NAME)")
    variables = {start.STAMP_VARIABLE: str(stamp_path), "PYTHONPATH": str(tmp_path)}
    assert start.STAMP_VARIABLE == installation.STAMP_VARIABLE
    with FileLock(f"{stamp_path}.lock"):
        process = subprocess.Popen(
            bootstrap.make_module_command("program"),
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.2)
        if succeeds:
            (tmp_path / "torch.py").write_text("NAME = 'just installed'")
            stamp_path.touch()
    expected = "just installed" if succeeds else "PyTorch could not be installed"
    assert expected in process.communicate()[0]


def test_pip_installs_if_uv_cannot_follow_its_settings(run_install):
    assert run_install("global.no-index='1'") == ["pip"]


@pytest.mark.parametrize("setting", ["index-url", "extra-index-url", "find-links"])
def test_a_source_in_the_pip_config_is_not_bypassed(setting, run_install):
    assert run_install(f"global.{setting}='https://mirror.example/simple'") == ["uv"]


@pytest.mark.parametrize(
    "variable", ["UV_DEFAULT_INDEX", "UV_INDEX", "UV_OFFLINE", "UV_CONFIG_FILE", "UV_TORCH_BACKEND"]
)
def test_a_source_in_a_uv_variable_is_not_bypassed(variable, run_install, monkeypatch):
    monkeypatch.setenv(variable, "value")
    assert run_install() == ["uv"]


@pytest.mark.parametrize(
    ("content", "expected_steps"),
    [
        ('[[index]]\nurl = "https://mirror.example/simple"', ["uv"]),
        ('link-mode = "copy"', ["probe", "uv-cpu"]),
    ],
)
def test_a_source_in_uv_toml_is_not_bypassed(content, expected_steps, run_install, tmp_path):
    (tmp_path / "uv.toml").write_text(content)
    assert run_install() == expected_steps


def test_uv_toml_is_looked_up_in_the_project_user_and_system_directories():
    paths = start.list_uv_config_paths({"XDG_CONFIG_HOME": "/user", "XDG_CONFIG_DIRS": "/a:/b"})
    expected = {"/user/uv/uv.toml", "/b/uv/uv.toml", "/etc/uv/uv.toml", f"{start.ROOT}/uv.toml"}
    assert expected <= set(map(str, paths))


@pytest.mark.parametrize("file_name", ["nvidiactl", "nvidia-smi"])
def test_a_machine_with_an_nvidia_driver_gets_the_default_build(file_name, run_install, tmp_path):
    (tmp_path / file_name).touch(mode=0o755)
    assert run_install() == ["uv"]


def test_macos_gets_the_default_build(run_install, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert run_install() == ["uv"]


def test_the_probe_reports_whether_a_url_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "PYTHON", sys.executable)
    monkeypatch.setattr(start, "INDEX_TIMEOUT_SECONDS", 60)
    page = tmp_path / "index.html"
    assert not start.is_url_reachable(page.as_uri(), dict(os.environ))
    page.touch()
    assert start.is_url_reachable(page.as_uri(), dict(os.environ))
