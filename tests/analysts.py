"""An OpenAI-compatible server on loopback, and a small environment for the skill bank's tests."""

import json
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from l2t.envs import Env, Opening, Reward

FRUITS = ["banana", "cherry", "damson", "guava", "lychee", "mango", "papaya"]


class Riddle(Env):
    """Two turns. Naming the fruit wins. So do a few other answers, so that a random model has something to learn."""

    def start(self):
        self.fruit, self.turns = FRUITS[self.row["n"] % len(FRUITS)], 0
        return Opening(f"Riddle {self.row['n']}", "Guess.")

    def step(self, action):
        self.turns += 1
        if self.turns == 1:
            return "Again."
        luck = zlib.crc32(action.text.encode()) % 8
        won = action.text == self.fruit or luck == 7
        return Reward(1.0 if won else luck / 16, float(won))

    def hidden_goal(self):
        return f"The fruit is {self.fruit}."


def completion(text):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}}]}


@contextmanager
def serving(answer):
    """`answer(prompt)` gives a status, a body and any headers. The server has `url`, and the `requests` that it got."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers.get("Authorization"), body))
            status, reply, *headers = answer(body["messages"][0]["content"])
            data = json.dumps(reply).encode()
            self.send_response(status)
            for header in [*headers, ("Content-Length", len(data))]:
                self.send_header(*header)
            with suppress(ConnectionError):  # the client has given up
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
