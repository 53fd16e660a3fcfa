"""hatchling's hook, which puts the binary into the wheel.

It compiles one for this machine, unless TORCHPARITY_WHEEL_BINARY names a file and
TORCHPARITY_WHEEL_PLATFORM says which of TAGS that file is for.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The binary is static, so one serves every Linux. Go itself needs macOS 12.
TAGS = {
    "linux-amd64": "manylinux2014_x86_64.manylinux_2_17_x86_64.musllinux_1_1_x86_64",
    "linux-arm64": "manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64",
    "darwin-amd64": "macosx_12_0_x86_64",
    "darwin-arm64": "macosx_12_0_arm64",
    "windows-amd64": "win_amd64",
    "windows-arm64": "win_arm64",
}


class BinaryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = re.sub(r"[-.]", "_", sysconfig.get_platform())
        if version == "editable":  # Python imports the checkout, so the binary goes there
            self.compile(Path(self.root, "pyref/package/torchparity/bin"))
        else:
            if given := os.environ.get("TORCHPARITY_WHEEL_BINARY"):
                binary, platform = Path(given), TAGS[os.environ["TORCHPARITY_WHEEL_PLATFORM"]]
            else:
                self.scratch = tempfile.TemporaryDirectory()  # kept until the wheel is written
                binary = self.compile(Path(self.scratch.name))
            build_data["force_include"][str(binary)] = f"torchparity/bin/{binary.name}"
        build_data.update(tag=f"py3-none-{platform}", pure_python=False)

    def compile(self, folder: Path) -> Path:
        if not shutil.which("go"):
            sys.exit("Building torchparity needs Go on the PATH. A wheel from `make dist` needs none.")
        binary = folder / ("torchparity.exe" if os.name == "nt" else "torchparity")
        flags = ["-trimpath", "-ldflags", f"-s -w -X main.version=v{self.metadata.version}"]
        command = ["go", "build", *flags, "-o", str(binary), "./tools/torchparity"]
        subprocess.run(command, cwd=self.root, env={**os.environ, "CGO_ENABLED": "0"}, check=True)
        return binary
