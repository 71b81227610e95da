"""A W&B server on loopback: enough for the real client to log a run and save a Report, or to meet an outage."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_VIEWER = {"id": "1", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}


def _answer(query, variables):
    if "upsertBucket" in query:
        project = {"id": "1", "name": variables.get("project"), "entity": {"id": "1", "name": "team"}}
        bucket = {"id": "1", "name": variables.get("name"), "displayName": "run", "config": "{}", "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}
    if "upsertView" in query:
        project = {"name": variables["projectName"], "entityName": variables["entityName"]}
        view = {"id": "REPORT", "name": "r", "displayName": variables["displayName"], "spec": variables["spec"]}
        return {"upsertView": {"view": view | {"project": project}}}
    if "createRunFiles" in query:
        return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
    if "query Run(" in query:
        run = {"id": f"stored-{variables['name']}", "name": variables["name"], "state": "finished", "projectId": "1"}
        return {"project": {"run": run | {"config": "{}", "summaryMetrics": '{"loss": 1}', "sweepName": None}}}
    if "internalId" in query:
        return {"project": {"internalId": "1"}}
    if "models(" in query:
        return {
            "models": {"edges": [], "pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}}
        }
    return {"viewer": _VIEWER} if "viewer" in query else {}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down = False
        self.received = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def variables_of(self, operation):
        return [body["variables"] for body in self.received if operation in body.get("query", "")]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = {}
        if self.path == "/graphql" and not self.server.down:
            body = json.loads(content)
            self.server.received.append(body)
            answer = {"data": _answer(body["query"], body.get("variables") or {})}
        encoded = json.dumps(answer).encode()
        self.send_response(503 if self.server.down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *_):
        pass


def read_offline_run(folder):
    """Its records, by type, as W&B's own reader gives them."""
    (file,) = folder.glob("*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
    records = {}
    for record in map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()):
        records.setdefault(record["type"], []).append(record[record["type"]])
    return records
