import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest
from huggingface_hub import HfFileSystem

from interp import Workspace
from interp.corpus.original_images import read_first_originals, read_originals
from sae.errors import LouvreError, UserError
from tests.support.containers import (
    compute_image_ids,
    create_hub_parquet,
    create_image_bytes,
    create_img2dataset_shard,
    create_tar,
    create_zip,
    read_column_by_path,
)

IMAGE_FILES = {
    f"{seed}.bmp": create_image_bytes(seed, "BMP") + np.random.default_rng(seed).bytes(150_000) for seed in range(8)
}


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the Hugging Face Hub routes that `HfFileSystem` uses for a data set, and static files under /files."""

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        if route_match := re.fullmatch(r"(?:/datasets/me/art/resolve/main|/files)/(.+)", path):
            return self.serve_file(route_match[1])
        if route_match := re.fullmatch(r"/api/datasets/me/art/tree/main/?(.*)", path):
            is_recursive = "recursive=true" in self.path.lower()
            path_prefix = f"{route_match[1]}/".lstrip("/")
            rows = [row for row in self.list_entries() if row["path"].startswith(path_prefix)]
            return self.send_body(
                200, [row for row in rows if is_recursive or "/" not in row["path"].removeprefix(path_prefix)]
            )
        if re.fullmatch(r"/api/datasets/me/art(/revision/main)?", path):
            return self.send_body(200, {"id": "me/art"})
        server.unknown_paths.append(path)
        return self.send_body(404, {}, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        request_body = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_body(200, [row for row in self.list_entries() if f"={row['path']}&" in f"{request_body}&"])

    def list_entries(self):
        files = self.server.files
        directories = {name.rpartition("/")[0] for name in files} - {""}
        return [{"type": "directory", "path": name, "oid": "0", "size": 0} for name in directories] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha256(data).hexdigest()}
            for name, data in files.items()
        ]

    def serve_file(self, name):
        if name in self.server.failing_files or name not in self.server.files:
            return self.send_body(403 if name in self.server.failing_files else 404, {})
        data = self.server.files[name]
        if range_match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            range_headers = {"Content-Range": f"bytes {range_match[1]}-{range_match[2]}/{len(data)}"}
            data = data[int(range_match[1]) : int(range_match[2]) + 1]
        self.server.bytes_sent[name] += len(data) * (self.command == "GET")
        return self.send_body(206, data, range_headers) if range_match else self.send_body(200, data)

    def send_body(self, status_code, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status_code)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files, server.bytes_sent, server.failing_files, server.unknown_paths = {}, Counter(), set(), []
        server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.address, "token": False})
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def write_memory_files(tmp_path):
    filesystem, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"

    def write_files(files):
        filesystem.pipe({f"{root}/{name}": data for name, data in files.items()})
        return root

    yield write_files
    filesystem.rm(root, recursive=True)


@pytest.fixture
def workspace(tmp_path, tiny_settings):
    return Workspace(tmp_path / "w", **tiny_settings)


@pytest.mark.parametrize("name", ["data/train-00000-of-00001.parquet", "a.tar", "a.tar.gz", "a.zip", "loose"])
def test_add_hub_dataset_downloads_it_once(workspace, hub_server, name, monkeypatch):
    monkeypatch.setattr("interp.corpus.image_ingestor.MAX_SPOOL_BYTES", 400_000)
    container_builders = {
        "parquet": create_hub_parquet,
        "tar": create_tar,
        "gz": lambda files: create_tar(files, "gz"),
        "zip": create_zip,
    }
    hub_server.files = (
        IMAGE_FILES if name == "loose" else {name: container_builders[name.rpartition(".")[2]](IMAGE_FILES)}
    )
    assert workspace.add("hf://datasets/me/art")[0].details["embedded"] == 8
    assert set(read_column_by_path(workspace, "image_id").values()) == set(compute_image_ids(IMAGE_FILES).values())
    assert set(read_column_by_path(workspace, "group").values()) == {"a" if name[0] == "a" else "art"}
    assert hub_server.bytes_sent.total() < 1.2 * sum(map(len, hub_server.files.values()))  # Indexes are read in blocks.
    hub_server.bytes_sent.clear()
    assert workspace.add(Path("hf://datasets/me/art/"))[0].details["images"] == 8
    assert not hub_server.bytes_sent and list(workspace.status().sources) == ["hf://datasets/me/art"]
    assert {data for _, data in read_originals(workspace._store, workspace.read().images)} == set(IMAGE_FILES.values())


def test_add_command_with_url_pattern_selects_split(louvre, hub_server, tiny_encoder, tmp_path):
    for seed, split in enumerate(["train", "test"]):
        hub_server.files[f"data/{split}-00000-of-00001.parquet"] = create_hub_parquet(
            {"a.png": create_image_bytes(seed)}
        )
    url = "hf://datasets/me/art/data/train-*.parquet"
    exit_code, stdout, _ = louvre("add", url, "-w", tmp_path / "w", "--encoder", tiny_encoder, "--layers", 2, "--json")
    assert exit_code == 0 and url in stdout
    assert Workspace(tmp_path / "w").read().images[["group", "split"]].to_numpy().tolist() == [["art", "train"]]
    assert louvre("remove", url, "-w", tmp_path / "w")[0] == 0


def test_run_after_server_failure_does_not_refetch_completed_shards(workspace, hub_server):
    hub_server.files = {f"0000{seed}.tar": create_tar({"0.png": create_image_bytes(seed)}) for seed in range(2)}
    hub_server.failing_files = {"00001.tar"}
    with pytest.raises(LouvreError, match=r"Could not read hf://datasets/me/art/00001.tar"):
        workspace.add("hf://datasets/me/art", kind="photo")
    hub_server.failing_files = {"00000.tar"}
    with pytest.raises(UserError, match="Add more images"):
        workspace.run()
    assert workspace.read().images[["kind", "status"]].to_numpy().tolist() == [["photo", "ok"]] * 2
    assert not list(read_first_originals(workspace._store, workspace.read().images[:1], 1))


def test_add_http_archive_reads_it_and_reports_missing_url(workspace, hub_server):
    hub_server.files["art.zip"] = create_zip({"oil/a.png": create_image_bytes(1)})
    workspace.add(f"{hub_server.address}/files/art.zip")
    assert read_column_by_path(workspace, "group") == {"oil/a.png": "oil"}
    assert not workspace.files_of(workspace.read().images.image_id[0])
    for url in (f"{hub_server.address}/files/none.zip", "hf://datasets/me/none"):
        with pytest.raises(UserError, match=f"nothing at {url}"):
            workspace.add(url)


def test_add_remote_directory_reads_catalog_and_sidecars(workspace, write_memory_files):
    files = {
        "x/a.png": create_image_bytes(1),
        "x/a.txt": b"a cat",
        "x/._a.png": b"",
        "catalog.csv": b"path,group\nx/a.png,sd\n",
    }
    workspace.add(write_memory_files(files), kind="generated")
    assert workspace.read().images[["group", "prompt"]].to_numpy().tolist() == [["sd", "a cat"]]
    assert workspace.add(write_memory_files({"x/a.png": create_image_bytes(2)}))[0].details["embedded"] == 1


def test_add_remote_img2dataset_shards_reads_captions(workspace, write_memory_files):
    assert "1 row" in workspace.add(write_memory_files(create_img2dataset_shard([1, None])))[0].message
    assert read_column_by_path(workspace, "caption") == {"00000.tar/000000000.jpg": "scene 1"}


@pytest.mark.parametrize(
    "address_template", ["me:SECRET@{}/a.zip", "SECRET@{}/a.zip", "{}/a.zip?token=SECRET", "me:SE/SECRET@{}/a"]
)
def test_url_with_credentials_is_neither_stored_nor_printed(louvre, hub_server, tmp_path, address_template):
    url = "http://" + address_template.format(hub_server.address.removeprefix("http://"))
    for arguments in (["add", url], ["add", tmp_path, "--catalog", url], ["remove", url]):
        exit_code, stdout, stderr = louvre(*arguments, "-w", tmp_path / "w")
        assert exit_code == 2 and "password, a token" in stderr and "SECRET" not in stdout + stderr
    assert not (tmp_path / "w").exists() and not hub_server.unknown_paths
