"""A local server that answers uploads and downloads as the Hugging Face Hub does, and keeps what it is sent."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

TOKENS = {"hf_write": "write", "hf_read": "read"}
COMMIT, LARGE = "1" * 40, 10**5


class Hub(ThreadingHTTPServer):
    """`repositories` maps a name to its `private` and its `files`. With `refuses_commits`, it has run out of room.

    `faults` maps the end of a path to the status and the message that it gets, or to "breaks" for no whole answer.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.refuses_commits = {}, {}, False
        self.faults = {}


def blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def described(content):
    """A large file's blob is only a pointer to it."""
    if len(content) <= LARGE:
        return {"blobId": blob_id(content)}
    hashed = hashlib.sha256(content).hexdigest()
    return {"blobId": blob_id(hashed.encode()), "lfs": {"sha256": hashed, "size": len(content), "pointerSize": 130}}


@contextmanager
def serving(monkeypatch, folder):
    """Inside, this process and those that it starts talk to a new `Hub` alone, with a token that only it knows."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = dict(HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False, HF_HUB_CACHE=str(folder / "hub-cache"))
        for name, value in (settings | {"HF_TOKEN_PATH": str(folder / "no-token")}).items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + template[template.index("/{") :])
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        for name, value in dict(HF_ENDPOINT=server.url, HF_TOKEN="hf_write", HF_HUB_DISABLE_UPDATE_CHECK="1").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_HOME", str(folder / "hub-home"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield server
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        fault = next((fault for end, fault in self.server.faults.items() if path.endswith(end)), None)
        status, answer = (fault[0], {"error": fault[1]}) if isinstance(fault, tuple) else self.answer(path, body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        if status >= 400:
            self.send_header("X-Error-Message", " ".join(answer["error"].split()))
            self.send_header("X-Error-Code", answer.get("code", ""))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD" and fault != "breaks":
            self.wfile.write(data)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass

    def answer(self, path, body):
        hub, role = self.server, TOKENS.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if path.startswith("/large/"):
            hub.large_files[path.removeprefix("/large/")] = body
            return 200, {}
        if role is None:
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            links = [one | {"actions": {"upload": {"href": f"{hub.url}/large/{one['oid']}"}}} for one in objects]
            return 200, {"transfer": "basic", "objects": links}
        name, action, file = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/\w+/?(.*))?", path).groups()
        if name not in hub.repositories:
            return 404, {"error": "Repository not found", "code": "RepoNotFound"}
        held = hub.repositories[name]["files"]
        if action in ("resolve", "tree") and file not in (*held, ""):
            return 404, {"error": "Entry not found", "code": "EntryNotFound"}
        if action == "resolve":
            return 200, held[file]
        if action == "tree":
            return 200, [{"type": "file", "path": at, "size": len(held[at]), "oid": blob_id(held[at])} for at in held]
        if action == "preupload":
            files = json.loads(body)["files"]
            modes = {one["path"]: "lfs" if one["size"] > LARGE else "regular" for one in files}
            return 200, {"files": [{"path": at, "uploadMode": how, "shouldIgnore": False} for at, how in modes.items()]}
        if action == "commit":
            return self.commit(name, map(json.loads, body.splitlines()))
        siblings = [{"rfilename": at, **described(content)} for at, content in held.items()]
        return 200, {"id": name, "sha": COMMIT, "private": hub.repositories[name]["private"], "siblings": siblings}

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] not in ("me", "team"):
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        self.server.repositories.setdefault(name, {"private": asked.get("visibility") == "private", "files": {}})
        return 200, {"url": f"{self.server.url}/{name}"}

    def commit(self, name, lines):
        if self.server.refuses_commits:
            return 403, {"error": "Storage limit reached"}
        files = self.server.repositories[name]["files"]
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
