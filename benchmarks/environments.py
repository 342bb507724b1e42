"""A virtual environment for each peer that has no build for our Python, created on first use."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(os.environ.get("BETAHAT_PEERS_DIRECTORY", Path(__file__).parents[1] / ".venv-peers"))
# By import name: the newest Python that the peer has wheels for, and the requirements.
ENVIRONMENTS = {
    "adelie": ("3.12", ["adelie>=1.1.52"]),
    "glum": ("3.14", ["glum>=3.4.1", "pandas"]),
    "pyfixest": ("3.14", ["pyfixest>=0.70.1"]),
    # 2026.4.0 requires `dal`, which not every package index has. pip takes it where it can.
    "sklearnex": ("3.14", ["scikit-learn-intelex>=2026.2.0", "scikit-learn<1.10", "pandas"]),
    "statsforecast": ("3.14", ["statsforecast>=2.1.1"]),
}


class PeerUnavailableError(Exception):
    """A peer is not installed, and cannot be."""


def prepare_environment(name):
    """Return the interpreter of the environment `name`, which is rebuilt if its entry changed."""
    version, requirements = ENVIRONMENTS[name]
    directory, specification = ROOT / name, repr(ENVIRONMENTS[name])
    interpreter, stamp = directory / "bin" / "python", directory / "specification"
    if stamp.exists() and stamp.read_text() == specification:
        return interpreter
    print(f"Installing {name} on Python {version} in {directory}", file=sys.stderr)
    commands = {
        f"python{version} -m venv failed": [f"python{version}", "-m", "venv", "--clear", directory],
        f"pip cannot install {requirements[0]} on Python {version}": [
            *(interpreter, "-m", "pip", "install", "--quiet", *requirements)
        ],
    }
    for failure, command in commands.items():
        try:
            # A pyenv shim runs only the selected version.
            subprocess.run(command, check=True, env=os.environ | {"PYENV_VERSION": version})
        except OSError, subprocess.CalledProcessError:
            raise PeerUnavailableError(failure) from None
    stamp.write_text(specification)
    return interpreter
