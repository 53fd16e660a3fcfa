"""Packs the binary and the Python package into a wheel.

pip calls this as its build backend. `make dist` runs it as: wheels.py BINARY PLATFORM FOLDER.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = ROOT / "pyref" / "package" / "torchparity"

# The binary is static, so one serves every Linux. Go itself needs macOS 12.
TAGS = {
    "linux-amd64": "manylinux2014_x86_64.manylinux_2_17_x86_64.musllinux_1_1_x86_64",
    "linux-arm64": "manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64",
    "darwin-amd64": "macosx_12_0_x86_64",
    "darwin-arm64": "macosx_12_0_arm64",
    "windows-amd64": "win_amd64",
    "windows-arm64": "win_arm64",
}

WHEEL = "Wheel-Version: 1.0\nGenerator: torchparity\nRoot-Is-Purelib: false\n"
METADATA = """\
Metadata-Version: 2.4
Name: torchparity
Version: {version}
Summary: Checks that a Transformer block equals PyTorch's, and says where and why it differs
License-File: LICENSE
Classifier: Typing :: Typed
Requires-Python: >=3.9
"""


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    if not shutil.which("go"):
        sys.exit("Building torchparity needs Go on the PATH. A wheel from `make dist` needs none.")
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "torchparity.exe" if os.name == "nt" else "torchparity")
        flags = ["-trimpath", "-ldflags", f"-s -w -X main.version={describe()}", "-o", str(binary)]
        environment = {**os.environ, "CGO_ENABLED": "0"}
        subprocess.run(["go", "build", *flags, "./tools/torchparity"], cwd=ROOT, env=environment, check=True)
        return pack(binary, re.sub(r"[-.]", "_", sysconfig.get_platform()), Path(wheel_directory))


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    name = f"torchparity-{version_of(describe())}"
    archive = Path(sdist_directory, f"{name}.tar.gz").resolve()
    metadata = f"--add-virtual-file={name}/PKG-INFO:{METADATA.format(version=version_of(describe()))}"
    command = ["git", "archive", f"--prefix={name}/", metadata, "-o", str(archive), "HEAD"]
    subprocess.run(command, cwd=ROOT, check=True)
    return archive.name


def describe() -> str:
    """What git calls the checkout, which is what the binary prints as its version."""
    if not (ROOT / ".git").exists():
        return ""
    command = ["git", "describe", "--tags", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def version_of(described: str) -> str:
    """Spells git's name as Python's packaging does: v1.2.0-3-gabc1234 becomes 1.2.0+3.gabc1234."""
    tagged = re.fullmatch(r"v(\d+(?:\.\d+)*)(.*)", described)
    release, rest = tagged.groups() if tagged else ("0.0.0", described and f"g{described}")
    local = ".".join(re.findall(r"[a-z0-9]+", rest.lower()))
    return f"{release}+{local}" if local else release


def pack(binary: Path, platforms: str, folder: Path) -> str:
    version = version_of(describe())
    info = f"torchparity-{version}.dist-info"
    tags = "".join(f"Tag: py3-none-{platform}\n" for platform in platforms.split("."))
    program = f"torchparity/bin/{binary.name}"
    sources = [*sorted(PACKAGE.glob("*.py")), PACKAGE / "py.typed"]
    files = {
        **{f"torchparity/{path.name}": path.read_bytes() for path in sources},
        program: binary.read_bytes(),
        f"{info}/METADATA": METADATA.format(version=version).encode(),
        f"{info}/WHEEL": (WHEEL + tags).encode(),
        f"{info}/entry_points.txt": b"[console_scripts]\ntorchparity = torchparity.__main__:main\n",
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel = folder / f"torchparity-{version}-py3-none-{platforms}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if name == program else 0o644)) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel.name


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


if __name__ == "__main__":
    pack(Path(sys.argv[1]), TAGS[sys.argv[2]], Path(sys.argv[3]))
