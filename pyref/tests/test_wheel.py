"""What hatchling builds, from a small copy of the project and a stand-in for the binary."""

import base64
import csv
import hashlib
import os
import re
import shutil
import subprocess
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = ["pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes", ".git_archival.txt"]
# Writes the file that -o names.
GO = '#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\nmkdir -p "${2%/*}" && echo compiled > "$2"\n'


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}  # which may ask for signatures
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """One Python with the backend, which pip's build isolation would install for each build."""
    folder = tmp_path_factory.mktemp("backend")
    venv.create(folder, symlinks=True, with_pip=True)
    requires = re.search(r"^requires = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    install = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, *re.findall(r'"(.*?)"', requires), "editables"], check=True)
    return folder / "bin/python"


@pytest.fixture
def build(python, tmp_path):
    (go := tmp_path / "go").write_text(GO)
    go.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"

    def run(project, kind="wheel", **variables):
        code = f"import sys, hatchling.build as b; print(b.build_{kind}(sys.argv[1]))"
        environment = {**os.environ, "PATH": path, **variables}
        name = subprocess.check_output([python, "-c", code, tmp_path], cwd=project, env=environment)
        return tmp_path / name.decode().strip()

    return run


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "pyref/package", folder / "pyref/package", ignore=shutil.ignore_patterns("bin"))
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    return folder


def version(wheel):
    return wheel.name.split("-")[1]


def unpacked(archive):
    with tarfile.open(archive) as packed:
        packed.extractall(archive.parent / "unpacked", filter="data")
    [folder] = (archive.parent / "unpacked").iterdir()
    return folder


@pytest.mark.parametrize(("tag", "expected"), [("v1.2.0", "1.2.0"), ("v1.2.0-rc1", "1.2.0rc1")])
def test_a_tag_is_the_version(build, project, tag, expected):
    git(project, "tag", tag)
    assert version(build(project)) == expected


def test_a_later_commit_keeps_its_version_through_the_sdist(build, project):
    git(project, "tag", "v1.2.0")
    git(project, "commit", "--allow-empty", "-m", "Second")
    direct = version(build(project))
    assert re.fullmatch(r"1\.2\.1\.dev1\+g[0-9a-f]+", direct)
    assert version(build(unpacked(build(project, "sdist")))) == direct


def test_a_shallow_clone_without_its_tag_builds(build, project, tmp_path):
    git(project, "tag", "v1.2.0")
    git(project, "commit", "--allow-empty", "-m", "Second")
    git(tmp_path, "clone", "--depth=1", project.as_uri(), "shallow")
    assert re.fullmatch(r"0\.[.\d]+dev1\+g[0-9a-f]+", version(build(tmp_path / "shallow")))


@pytest.mark.parametrize(("tag", "expected"), [("v1.2.0", r"1\.2\.0"), ("build-7", r"0\.0.*")])
def test_a_git_archive_builds(build, project, tmp_path, tag, expected):
    git(project, "tag", tag)
    git(project, "archive", "--prefix=copy/", "-o", tmp_path / "copy.tar", "HEAD")
    assert re.fullmatch(expected, version(build(unpacked(tmp_path / "copy.tar"))))


def test_an_editable_install_leaves_only_an_ignored_binary(build, project):
    build(project, "editable")
    assert (project / "pyref/package/torchparity/bin/torchparity").read_text() == "compiled\n"
    assert git(project, "status", "--porcelain") == ""


def test_a_wheel_records_each_file_and_needs_nothing(build, project, tmp_path):
    (binary := tmp_path / "torchparity").write_bytes(b"a binary")
    binary.chmod(0o755)
    path = build(project, TORCHPARITY_WHEEL_BINARY=str(binary), TORCHPARITY_WHEEL_PLATFORM="linux-arm64")
    assert path.name.endswith("-none-manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64.whl")
    info = f"torchparity-{version(path)}.dist-info"
    with zipfile.ZipFile(path) as wheel:
        rows = list(csv.reader(wheel.read(f"{info}/RECORD").decode().splitlines()))
        assert [row[0] for row in rows] == wheel.namelist()
        for name, digest, _ in rows[:-1]:
            recorded = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
            assert recorded == hashlib.sha256(wheel.read(name)).digest()
        assert "torchparity/py.typed" in wheel.namelist()
        assert b"Requires-Dist" not in wheel.read(f"{info}/METADATA")
        assert wheel.read("torchparity/bin/torchparity") == b"a binary"
        assert wheel.getinfo("torchparity/bin/torchparity").external_attr >> 16 & 0o777 == 0o755
