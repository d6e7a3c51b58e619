"""A mock Hugging Face Hub on the loopback interface: dataset and model repositories, commits, and large files.

    with HubServer(tmp_path) as hub:
        hub.run("from dataset_scripts.hub import upload_directory; upload_directory('run', 'lab/model', 'model')")
        assert hub.repos["models", "lab/model"].private

Clients run in a child process, because the Hub libraries fix their endpoint when they are imported. The child's proxy
is this server too, so none of its requests can leave the machine.
"""

import base64
import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from flask import Flask, Response, abort, jsonify, request, send_file
from werkzeug.serving import make_server

USER, TOKEN = "tester", "hf_dummy"
LARGE_BYTES, LARGE_SUFFIXES = 1_000_000, (".parquet", ".safetensors", ".bin")
REPO = "/api/<any(models,datasets):kind>/<owner>/<name>"


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})  # commit -> path -> SHA-256 of the content

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]


def abort_request(status, code):
    abort(Response(json.dumps({"error": code}), status, {"X-Error-Code": code}, mimetype="application/json"))


class HubServer:
    def __init__(self, directory):
        self.directory = Path(directory) / "hub"
        (self.directory / "blobs").mkdir(parents=True)
        self.repos = {}  # ("models" or "datasets", id) -> Repo
        self.downloads = []  # the path of every file that was fetched

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.server = make_server("127.0.0.1", 0, self._create_application(), threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def build_environment(self, token=TOKEN):
        """Return a client's environment variables: this server, a separate cache, and a dummy token or none."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) and "PROXY" not in name.upper()
        }
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.directory / f"home-{token}"),
            "HF_TOKEN": token or "",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "http_proxy": self.url,
            "https_proxy": self.url,
        }

    def run(self, code, *arguments, token=TOKEN):
        """Run Python code as a client, and return what it prints. A failure raises RuntimeError with its output."""
        command = [sys.executable, "-c", code, *map(str, arguments)]
        result = subprocess.run(
            command, env=self.build_environment(token), cwd=self.directory, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(result.stderr)
        return result.stdout

    def get_blob_path(self, digest):
        return self.directory / "blobs" / digest

    def store_blob(self, content):
        digest = hashlib.sha256(content).hexdigest()
        self.get_blob_path(digest).write_bytes(content)
        return digest

    def _get_repo(self, kind, owner, name, write=False):
        repo = self.repos.get((kind, f"{owner}/{name}"))
        if repo is None or ((repo.private or write) and request.headers.get("Authorization") != f"Bearer {TOKEN}"):
            abort_request(404, "RepoNotFound")
        return repo

    def _get_commit(self, kind, owner, name, revision):
        repo = self._get_repo(kind, owner, name)
        commit = repo.head if revision == "main" else revision
        if commit not in repo.commits:
            abort_request(404, "RevisionNotFound")
        return commit, repo.commits[commit]

    def _list_entries(self, files):
        directories = {str(directory) for path in files for directory in Path(path).parents} - {"."}
        return [{"type": "directory", "path": directory, "oid": "0" * 40} for directory in sorted(directories)] + [
            {"type": "file", "path": path, "oid": digest[:40], "size": self.get_blob_path(digest).stat().st_size}
            for path, digest in sorted(files.items())
        ]

    def _create_application(self):
        app = Flask(__name__)
        self._add_upload_routes(app)
        self._add_download_routes(app)
        return app

    def _add_upload_routes(self, app):
        @app.get("/api/whoami-v2")
        def get_user():
            return {"name": USER, "type": "user", "orgs": []}

        @app.post("/api/validate-yaml")
        def validate_yaml():
            return {"errors": [], "warnings": []}

        @app.post("/api/repos/create")
        def create_repo():
            if request.headers.get("Authorization") != f"Bearer {TOKEN}":
                abort_request(401, "Unauthorized")
            body = request.json
            kind, repo_id = f"{body.get('type') or 'model'}s", f"{body.get('organization') or USER}/{body['name']}"
            status = 409 if (kind, repo_id) in self.repos else 200
            private = bool(body.get("private")) or body.get("visibility") == "private"
            self.repos.setdefault((kind, repo_id), Repo(private))
            return {"url": f"{self.url}/{'datasets/' if kind == 'datasets' else ''}{repo_id}"}, status

        @app.post(f"{REPO}/preupload/<revision>")
        def select_upload_modes(kind, owner, name, revision):
            self._get_repo(kind, owner, name, write=True)
            files = request.json["files"]
            large_mask = [file["size"] > LARGE_BYTES or file["path"].endswith(LARGE_SUFFIXES) for file in files]
            return {
                "files": [
                    {"path": file["path"], "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
                    for file, is_large in zip(files, large_mask)
                ]
            }

        @app.post("/<path:repo>.git/info/lfs/objects/batch")
        def list_lfs_actions(repo):
            objects = request.get_json(force=True)["objects"]
            for item in objects:
                if not self.get_blob_path(item["oid"]).exists():
                    item["actions"] = {"upload": {"href": f"{self.url}/upload"}}
            return {"transfer": "basic", "objects": objects}

        @app.put("/upload")
        def upload_blob():
            return {"oid": self.store_blob(request.get_data())}

        @app.post(f"{REPO}/commit/<revision>")
        def create_commit(kind, owner, name, revision):
            repo = self._get_repo(kind, owner, name, write=True)
            files = dict(repo.files)
            for line in map(json.loads, request.get_data().splitlines()):
                action, value = line["key"], line["value"]
                if action == "file":
                    files[value["path"]] = self.store_blob(base64.b64decode(value["content"]))
                elif action == "lfsFile":
                    files[value["path"]] = (
                        value["oid"] if self.get_blob_path(value["oid"]).exists() else abort_request(400, "NoBlob")
                    )
                elif action == "deletedFile":
                    del files[value["path"]]
            commit = hashlib.sha1(json.dumps([repo.head, files]).encode()).hexdigest()
            repo.commits[commit] = files
            prefix = "datasets/" if kind == "datasets" else ""
            return {"commitUrl": f"{self.url}/{prefix}{owner}/{name}/commit/{commit}", "commitOid": commit}

    def _add_download_routes(self, app):
        @app.get(REPO)
        @app.get(f"{REPO}/revision/<revision>")
        def get_repo_info(kind, owner, name, revision="main"):
            commit, files = self._get_commit(kind, owner, name, revision)
            private = self._get_repo(kind, owner, name).private
            siblings = [{"rfilename": path} for path in files]
            return {"id": f"{owner}/{name}", "sha": commit, "private": private, "siblings": siblings}

        @app.get(f"{REPO}/tree/<revision>")
        @app.get(f"{REPO}/tree/<revision>/<path:directory>")
        def list_tree(kind, owner, name, revision, directory="."):
            is_recursive = request.args.get("recursive", "").lower() in ("true", "1")
            entries = [
                entry
                for entry in self._list_entries(self._get_commit(kind, owner, name, revision)[1])
                if Path(directory) in list(Path(entry["path"]).parents)[: None if is_recursive else 1]
            ]
            return jsonify(entries) if entries or directory == "." else abort_request(404, "EntryNotFound")

        @app.post(f"{REPO}/paths-info/<revision>")
        def get_paths_info(kind, owner, name, revision):
            requested = request.json["paths"] if request.is_json else request.form.getlist("paths")
            entries = self._list_entries(self._get_commit(kind, owner, name, revision)[1])
            return jsonify([entry for entry in entries if entry["path"] in requested])

        @app.get("/<owner>/<name>/resolve/<revision>/<path:path>")
        @app.get("/<any(datasets):kind>/<owner>/<name>/resolve/<revision>/<path:path>")
        def download_file(owner, name, revision, path, kind="models"):
            commit, files = self._get_commit(kind, owner, name, revision)
            if path not in files:
                return {"error": "EntryNotFound"}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            if request.method == "GET":
                self.downloads.append(path)
            response = send_file(self.get_blob_path(files[path]), etag=files[path])
            response.headers["X-Repo-Commit"] = commit
            return response
