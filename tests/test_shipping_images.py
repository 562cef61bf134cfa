"""What builds and starts the images, as far as that needs no container."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from mssmplus_app import __version__
from mssmplus_app.work import environment

ROOT = Path(__file__).parents[1]
MEMBERS = "bin/recon-all", "subjects/bert/mri", "subjects/fsaverage/surf", "subjects/fsaverage4/surf"


@pytest.fixture
def download(rng, tmp_path):
    """Unpacks an archive from a server whose first answer breaks off halfway. Returns the status and the files."""
    if not shutil.which("wget"):
        pytest.skip("wget is not installed")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name in MEMBERS:
            (member := tarfile.TarInfo(f"./freesurfer/{name}")).size = 50_000
            archive.addfile(member, io.BytesIO(rng.bytes(member.size)))
    content = packed.getvalue()

    class Unsteady(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(content) - start)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
            self.end_headers()
            self.wfile.write(content[start:] if start else content[: len(content) // 2])

    def run(*patterns, checksum=None):
        variables = {"PATH": os.environ["PATH"], "FREESURFER_URL": f"http://127.0.0.1:{server.server_port}/"}
        variables["FREESURFER_SHA256"] = checksum or hashlib.sha256(content).hexdigest()
        status = subprocess.run([ROOT / "deploy/fetch-freesurfer.sh", tmp_path, *patterns], env=variables).returncode
        return status, {name for name in MEMBERS if (tmp_path / "freesurfer" / name).exists()}

    with HTTPServer(("127.0.0.1", 0), Unsteady) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_a_broken_download_goes_on_and_the_slim_image_unpacks_only_templates(download):
    assert download("freesurfer/subjects/fsaverage*") == (0, {"subjects/fsaverage/surf"})
    assert download() == (0, {"bin/recon-all", "subjects/fsaverage/surf"})


def test_another_archive_fails_the_build(download):
    assert download(checksum="0" * 64)[0] == 1


@pytest.mark.parametrize(("best", "chosen"), [({"processor"}, "best"), ({"no_such_flag"}, "plain")])
def test_a_container_gets_a_writable_copy_of_the_loops_for_its_processor(best, chosen, tmp_path, monkeypatch):
    for name in ("best", "plain"):
        (tmp_path / "image" / name).mkdir(parents=True)
        (tmp_path / "image" / name / "loop").write_text(name)
    monkeypatch.setattr(environment, "PRECOMPILED", tmp_path / "image")
    monkeypatch.setattr(environment, "PROCESSORS", {"best": best, "plain": set()})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {})

    environment.isolate()

    cache = Path(os.environ["NUMBA_CACHE_DIR"])
    assert os.environ["NUMBA_CPU_NAME"] == (cache / "loop").read_text() == chosen
    assert not cache.is_relative_to(tmp_path / "image")


def test_brainlife_takes_the_image_that_its_repository_released(tmp_path):
    (tmp_path / "mssmplus_app").symlink_to(ROOT / "mssmplus_app")
    (tmp_path / "singularity").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "singularity").chmod(0o755)
    how = {"cwd": tmp_path, "env": {"PATH": f"{tmp_path}:/usr/bin:/bin"}, "capture_output": True, "text": True}
    subprocess.run(["git", "init"], check=True, **how)
    assert "Set MSSMPLUS_IMAGE" in subprocess.run([ROOT / "main"], **how).stderr

    subprocess.run(["git", "remote", "add", "origin", "https://github.com/Some-Lab/mssmplus.git"], check=True, **how)
    assert f" docker://ghcr.io/some-lab/mssmplus:{__version__} " in subprocess.run([ROOT / "main"], **how).stdout
