"""Set Evenhand up in .venv, if that is not done yet, and then run it.

python3 start.py app        open the dashboard (any `evenhand` command works here)
python3 start.py test       run the tests (further arguments go to pytest)

Any Python from 3.9 runs this file. .venv gets the one that .python-version names.
"""

import ast
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Optional

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
INTERPRETER = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PYTHON = str(ENVIRONMENT / INTERPRETER)
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
COMPLETE_FLAG, STAMP_VARIABLE = "--complete-installation", "EVENHAND_INSTALLATION_STAMP"
# For each pip setting, uv's environment variable and its list separator.
UV_VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "cert": ("SSL_CERT_FILE", " "),
}
# These have no effect on which packages are installed, or from where.
IGNORED_PIP_SETTINGS = (
    *("timeout", "default-timeout", "retries", "cache-dir", "no-cache-dir", "no-input"),
    *("quiet", "verbose", "progress-bar", "no-color", "disable-pip-version-check"),
    *("root-user-action", "break-system-packages", "require-virtualenv", "no-warn-script-location"),
)
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu/torch/"
INDEX_TIMEOUT_SECONDS = 3
# The native driver, a container's device, and the driver under WSL.
NVIDIA_DRIVER_PATHS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
# Matches the uv settings that select a package source, in a variable's name or in uv.toml.
UV_SOURCE_PATTERN = re.compile(r"index|find.links|offline|torch.backend|config.file", re.IGNORECASE)


def install(with_tests: bool, defers_torch: bool = False) -> None:
    """Install the project into .venv, unless it is current. `with_tests` adds the dev extra.

    With `defers_torch`, this returns while another process still installs PyTorch.
    """
    project = (ROOT / "pyproject.toml").read_bytes() + PYTHON_VERSION.encode() + bytes(ROOT)
    fingerprint = hashlib.sha256(project).hexdigest()
    stamp_path = get_stamp_path(with_tests)
    if stamp_path.exists() and stamp_path.read_text() == fingerprint:
        return
    stamp_path.unlink(missing_ok=True)
    packages = "PyTorch" if STAMP_VARIABLE in os.environ else "Evenhand"
    print(f"Installing {packages} into .venv. This can take a few minutes, once.", file=sys.stderr)
    if not has_required_version(PYTHON):
        create_environment()
    run_or_exit(PYTHON, "-m", "ensurepip")  # An environment that another tool made may have no pip.
    # Most of the libraries' modules are never imported, and compiling them all takes a minute.
    compile_flag = "--compile" if sys.dont_write_bytecode else "--no-compile"
    arguments = (compile_flag, "--editable", ".[dev]" if with_tests else ".")
    if defers_torch and install_without_torch(*arguments):
        start_background_installation()
        return
    if not install_with_uv(*arguments):
        print("uv did not complete the installation. Using pip instead.", file=sys.stderr)
        run_or_exit(PYTHON, "-m", "pip", "install", *arguments)
    for path in {stamp_path, get_stamp_path(with_tests=False)}:
        path.write_text(fingerprint)


def get_stamp_path(with_tests: bool) -> Path:
    return ENVIRONMENT / ("installed-dev" if with_tests else "installed")


def install_without_torch(*arguments: str) -> bool:
    """Run `install_with_uv` for all but PyTorch, which is most of the download."""
    excludes_path = ENVIRONMENT / "excludes.txt"
    excludes_path.write_text("torch\ntorchvision\n")
    return install_with_uv(*arguments, "--excludes", str(excludes_path), needs_torch=False)


def start_background_installation() -> None:
    """Start `complete_installation` in a child process, and return once it holds its lock."""
    os.environ[STAMP_VARIABLE] = str(get_stamp_path(with_tests=False))
    environment = {**os.environ, "UV_NO_PROGRESS": "1"}  # Its bars would erase the dashboard's URL.
    command = [PYTHON, str(ROOT / "start.py"), COMPLETE_FLAG]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
    assert child.stdout is not None
    child.stdout.readline()


def complete_installation() -> None:
    """Install what is missing, holding the lock that trainer/utils/installation.py waits for."""
    from filelock import FileLock

    with FileLock(f"{os.environ[STAMP_VARIABLE]}.lock"), suppress(KeyboardInterrupt):
        print(flush=True)
        install(with_tests=False)
        print("PyTorch is installed.", file=sys.stderr)


def install_with_uv(*arguments: str, needs_torch: bool = True) -> bool:
    """Run `uv pip install` with `arguments`, and return whether it succeeded."""
    if not run_command(PYTHON, "-m", "pip", "install", "--quiet", "uv"):
        return False
    pip_config = subprocess.run(
        [PYTHON, "-m", "pip", "config", "list"], capture_output=True, text=True
    )
    variables = get_uv_variables(pip_config.stdout)
    if pip_config.returncode or variables is None:
        return False
    command = (PYTHON, "-m", "uv", "pip", "install", *arguments)
    if needs_torch and should_use_cpu_index({**os.environ, **variables}):
        print("There is no NVIDIA driver, so PyTorch's CPU build is installed.", file=sys.stderr)
        if run_command(*command, "--torch-backend", "cpu", **variables):
            return True
        print("The CPU build did not install. Using the default index instead.", file=sys.stderr)
    return run_command(*command, **variables)


def should_use_cpu_index(environment: dict[str, str]) -> bool:
    """Return whether uv, run in `environment`, should take torch from PyTorch's CPU index.

    Only the Linux wheels on PyPI depend on CUDA. `--torch-backend` ignores every configured index,
    so PyTorch's is not contacted at all if the user has configured a package source.
    """
    return (
        sys.platform == "linux"
        and not has_nvidia_driver()
        and not has_configured_source(environment)
        and is_url_reachable(TORCH_CPU_INDEX, environment)
    )


def has_nvidia_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, NVIDIA_DRIVER_PATHS))


def has_configured_source(environment: dict[str, str]) -> bool:
    """Return whether a variable in `environment`, or a uv.toml, selects a package source."""
    settings = [
        name
        for name, value in environment.items()
        if value and name.startswith("UV_") and name != "UV_INDEX_STRATEGY"
    ]
    for path in list_uv_config_paths(environment):
        with suppress(OSError):
            settings.append(path.read_text(errors="replace"))
    return any(map(UV_SOURCE_PATTERN.search, settings))


def list_uv_config_paths(environment: dict[str, str]) -> list[Path]:
    """Return the project, user and system paths at which uv looks for uv.toml on Linux."""
    user_directory = environment.get("XDG_CONFIG_HOME") or Path("~/.config").expanduser()
    system_directories = (environment.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [directory / "uv.toml" for directory in (ROOT, *ROOT.parents)] + [
        Path(directory, "uv", "uv.toml")
        for directory in (user_directory, *system_directories, "/etc")
    ]


def is_url_reachable(url: str, environment: dict[str, str]) -> bool:
    """Return whether a HEAD request for `url` succeeds within `INDEX_TIMEOUT_SECONDS`.

    It runs in a subprocess, because a socket's timeout does not cover the DNS lookup.
    """
    script = "import sys, urllib.request as r; r.urlopen(r.Request(sys.argv[1], method='HEAD'))"
    try:
        process = subprocess.run(
            [PYTHON, "-c", script, url],
            capture_output=True,
            env=environment,
            timeout=INDEX_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return not process.returncode


def get_uv_variables(pip_config: str) -> Optional[dict[str, str]]:
    """Translate the output of `pip config list`, which uv ignores, into uv's variables.

    Return None if a setting has no translation: uv could then use a source that pip would not.
    """
    # As in pip, the newest version wins, whichever index has it.
    variables = {"UV_PYTHON": PYTHON, "UV_INDEX_STRATEGY": "unsafe-best-match"}
    for section in ("global", "install", ":env:"):  # In ascending precedence.
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", pip_config, re.MULTILINE):
            if name in UV_VARIABLES:
                variable, separator = UV_VARIABLES[name]
                variables[variable] = separator.join(ast.literal_eval(value).split())
            elif name not in IGNORED_PIP_SETTINGS:
                print(f"uv cannot follow pip's setting {name!r}.", file=sys.stderr)
                return None
    return variables


def has_required_version(python: str) -> bool:
    if not Path(python).exists():
        return False
    process = subprocess.run([python, "--version"], capture_output=True, text=True)
    return process.stdout.startswith(f"Python {PYTHON_VERSION}.")


def create_environment() -> None:
    """Create an empty .venv with `PYTHON_VERSION`, replacing any existing one."""
    venv_arguments = ("-m", "venv", "--clear", str(ENVIRONMENT))
    if has_required_version(sys.executable):
        run_or_exit(sys.executable, *venv_arguments)
        return
    print(f"Finding Python {PYTHON_VERSION} with uv, which may download it.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        temporary_python = str(Path(directory, INTERPRETER))
        run_or_exit(sys.executable, "-m", "venv", directory)
        run_or_exit(temporary_python, "-m", "pip", "install", "uv")
        uv_run = ("-m", "uv", "run", "--no-project", "--python", PYTHON_VERSION)
        run_or_exit(temporary_python, *uv_run, "python", *venv_arguments)


def install_browser() -> None:
    if any(map(shutil.which, BROWSERS)):
        return
    if shutil.which("apt-get") and os.geteuid() == 0:
        run_or_exit("apt-get", "update")
        run_or_exit("apt-get", "install", "--yes", "chromium")
    else:
        run_or_exit(PYTHON, "-m", "playwright", "install", "chromium")


def run_command(*command: str, **variables: str) -> bool:
    """Run `command` with the added environment `variables`, and return whether it succeeded."""
    environment = {**os.environ, **variables}
    return not subprocess.run(command, cwd=ROOT, stdout=sys.stderr, env=environment).returncode


def run_or_exit(*command: str) -> None:
    if not run_command(*command):
        sys.exit(f"Setup failed at: {' '.join(command)}\nFix the error above, and run this again.")


def main(arguments: list[str]) -> int:
    if not arguments:
        sys.exit(__doc__)
    if arguments == [COMPLETE_FLAG]:
        complete_installation()
        return 0
    is_test = arguments[0] == "test"
    install(with_tests=is_test, defers_torch=arguments[0] == "app")
    command = [PYTHON, "-P", str(ROOT / "evenhand.py"), *arguments]
    if is_test:
        install_browser()
        os.chdir(ROOT)
        command = [PYTHON, "-m", "pytest", *arguments[1:]]
    if os.name != "nt":
        os.execv(PYTHON, command)  # So that signals reach the program itself.
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
