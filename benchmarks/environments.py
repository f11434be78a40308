"""Virtual environments for the peer libraries under `.peers/`, created on first use.

The peers do not support fastirl's Python version, so they run on `python3.12`, or on the
interpreter that the environment variable `FASTIRL_PEER_PYTHON` names. They need several gigabytes.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT

REQUIREMENTS = {
    "econirl": "econirl==0.1.1",
    "imitation": "imitation==1.0.1",
    "xlogit": "xlogit==0.2.7 pandas",
}


def prepare_interpreter(library: str) -> Path:
    """Return the interpreter that can import `library`: this one, unless `library` is a peer."""
    if library not in REQUIREMENTS:
        return Path(sys.executable)
    directory = ROOT / ".peers" / library
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp_path, requirement = directory / "installed.txt", REQUIREMENTS[library]
    if not stamp_path.exists() or stamp_path.read_text() != requirement:
        print(f"Installing {requirement} in {directory}", file=sys.stderr)
        subprocess.run([_find_peer_python(), "-m", "venv", "--clear", directory], check=True)
        install_command = [python, "-m", "pip", "install", "--quiet", *requirement.split()]
        subprocess.run(install_command, check=True, stdout=sys.stderr)
        stamp_path.write_text(requirement)
    return python


def _find_peer_python() -> str:
    name = os.environ.get("FASTIRL_PEER_PYTHON", "python3.12")
    if (path := shutil.which(name)) is None:
        raise LookupError(
            f"The peer libraries need Python 3.12, and {name!r} was not found. Install it, or set "
            "FASTIRL_PEER_PYTHON to its path."
        )
    return path
