"""A local server that answers the requests of an upload as the Hugging Face Hub does, and keeps what it is sent."""

import base64
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS = {"hf_write": "write", "hf_read": "read"}


class Hub(ThreadingHTTPServer):
    """`repositories` maps a name to its `private` and its `files`. With `refuses_commits`, it has run out of room."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.refuses_commits = {}, {}, False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(self.path.partition("?")[0], body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET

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
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", path).groups()
        if name not in hub.repositories:
            return 404, {"error": "Repository not found"}
        if action == "preupload":
            files = json.loads(body)["files"]
            modes = {one["path"]: "lfs" if one["size"] > 10**5 else "regular" for one in files}
            return 200, {"files": [{"path": at, "uploadMode": how, "shouldIgnore": False} for at, how in modes.items()]}
        if action == "commit":
            return self.commit(name, map(json.loads, body.splitlines()))
        siblings = [{"rfilename": file} for file in hub.repositories[name]["files"]]
        return 200, {"id": name, "private": hub.repositories[name]["private"], "siblings": siblings}

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] not in ("me", "team"):
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        self.server.repositories[name] = {"private": asked.get("visibility") == "private", "files": {}}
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
