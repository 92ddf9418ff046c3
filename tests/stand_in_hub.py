"""A stand-in for the Hugging Face Hub on localhost, with the routes that its client uses."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
ROLES = {"hf_write": "write", "hf_read": "read"}  # by token. Both are the user `me`


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs = {}, set(), {}  # a repository maps names to bytes
        self.writes, self.refuses_commits = [], False  # the paths of all requests that may write


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def role(self):
        return ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))

    def may_write(self, repo):
        allowed = self.role == "write" and repo.startswith("me/")
        return allowed or self.reply({"error": "You don't have the rights"}, 403)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path == "/api/whoami-v2":
            user = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": self.role}}}
            return self.reply(user) if self.role else self.reply({"error": "Invalid token"}, 401)
        repo, route = re.fullmatch(r"(?:/api/models)?/([^/]+/?[^/]*)(.*)", path).groups()
        if (files := self.server.repos.get(repo)) is None:
            return self.reply({"error": "Not found"}, 404, X_Error_Code="RepoNotFound")
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route.startswith("/auth-check"):
            return self.may_write(repo) and self.reply({})
        if route.startswith("/tree/"):
            sizes = ((name, len(content)) for name, content in files.items())
            return self.reply(
                [{"type": "file", "path": x, "size": n, "oid": oids[x]} for x, n in sizes]
            )
        if route.startswith("/resolve/"):
            name = route.split("/", 3)[3]
            return self.reply(files[name], ETag=f'"{oids[name]}"', X_Repo_Commit=COMMIT)
        return self.reply(
            {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
        )

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.writes.append(path)
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.reply({})
        if "/commit/" in path:
            return self.commit("/".join(path.split("/")[3:5]), map(json.loads, body.splitlines()))
        given = json.loads(body)
        if path == "/api/repos/create":
            return self.create(f"{given['organization']}/{given['name']}", given)
        if "/preupload/" in path:
            modes = {True: "lfs", False: "regular"}
            files = [x | {"uploadMode": modes[x["size"] > 50_000]} for x in given["files"]]
            return self.reply({"files": [x | {"shouldIgnore": False} for x in files]})
        if path.endswith("/objects/batch"):
            actions = {"upload": {"href": f"{hub.endpoint}/blobs/new"}}
            return self.reply({"objects": [x | {"actions": actions} for x in given["objects"]]})
        return self.reply({})

    do_PUT = do_POST

    def create(self, repo, given):
        hub = self.server
        if not self.may_write(repo):
            return
        status = 409 if repo in hub.repos else 200
        if status == 200 and (given.get("private") or given.get("visibility") == "private"):
            hub.private.add(repo)
        hub.repos.setdefault(repo, {".gitattributes": b""})
        self.reply({"url": f"{hub.endpoint}/{repo}"}, status)

    def commit(self, repo, lines):
        hub = self.server
        if hub.refuses_commits:
            return self.reply({"error": "Storage limit reached"}, 400)
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile":
                del hub.repos[repo][value["path"]]
            elif key == "file":
                hub.repos[repo][value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                hub.repos[repo][value["path"]] = hub.blobs[value["oid"]]
        url = f"{hub.endpoint}/{repo}/commit/{COMMIT}"
        return self.reply({"commitUrl": url, "commitOid": COMMIT})


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
