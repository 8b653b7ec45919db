"""Enough of the Hub's HTTP API, on loopback, for the real `huggingface_hub` client to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


def sha(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.branches, self.commits = {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def files(self, repo, revision):
        versions = {name: files for (owner, name), files in self.branches.items() if owner == repo}
        versions["main"] = self.repos[repo]
        return (versions | {sha(files): files for files in versions.values()})[unquote(revision or "main")]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        path = urlparse(self.path).path
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if "/tree/" in path:  # Only asked for folders that the tests' repos lack.
            return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound")
        found = info or download
        if not found or found[1] not in self.server.repos:
            return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        files = self.server.files(found[1], found[2])
        if info:
            return self.reply({"id": info[1], "sha": sha(files), "siblings": [{"rfilename": name} for name in files]})
        if download[3] not in files:
            return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha(files))
        content = files[download[3]]
        return self.reply(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=sha(files))

    do_HEAD = do_GET

    def do_POST(self):
        hub, url = self.server, urlparse(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if url.path == "/api/validate-yaml":
            return self.reply({})
        if url.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            hub.repos.setdefault(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", url.path).groups()
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        header, *entries = [json.loads(line)["value"] for line in body.splitlines()]
        files = {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
        is_pr, branch = "create_pr" in url.query, hub.files(repo, revision)
        hub.commits.append({"repo": repo, "files": files, "is_pr": is_pr, "parent": header.get("parentCommit")})
        if not is_pr:
            branch.update(files)
        pr_url = f"{hub.url}/{repo}/discussions/1"
        commit = {"commitUrl": f"{hub.url}/{repo}/commit/{sha(branch)}", "commitOid": sha(branch)}
        return self.reply({**commit, "pullRequestUrl": pr_url})
