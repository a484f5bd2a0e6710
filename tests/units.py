"""A unit whose harness has a fault, and a model on loopback that follows its instructions."""

import contextlib
import http.server
import json
import threading
import types
from pathlib import Path

from whiffletree.harness_space.units.material import Material
from whiffletree.rollout.improve.unit_store import create_unit

SAMPLE = Path(__file__).parent / "data/shouting"
FAULT = "Always use lower case."


def task_line(verb, word, split):
    expected = {"out.txt": word.upper() if verb == "Shout" else word}
    line = {"id": word, "prompt": f"{verb} {word}.", "expected_files": expected, "split": split}
    return json.dumps(line) + "\n"


def faulty_unit(path, held_out=40):
    lines = [task_line("Shout", f"seen{n}", "train") for n in range(6)]
    lines += [task_line("Shout", f"hidden{n}", "held_out") for n in range(held_out)]
    (tasks := path.with_name("listed.jsonl")).write_text("".join(lines))
    create_unit(path, Material.of("00000", {"instructions.md": FAULT.encode()}), str(tasks))
    return path


def act(messages):
    system, (verb, word) = messages[0]["content"], messages[1]["content"].rstrip(".").split()
    if messages[-1]["role"] == "tool":
        return {"content": "Done."}
    loud = "Always use capitals" in system or (verb == "Shout" and FAULT not in system)
    arguments = json.dumps({"command": f"echo {word.upper() if loud else word} > out.txt"})
    call = {"name": "execute_bash", "arguments": arguments}
    return {"content": "Plan: echo.", "tool_calls": [{"id": "1", "function": call}]}


@contextlib.contextmanager
def models():
    """The model `proposer` answers with `.propose`, and any other acts. `.before` sees each
    request, and may return a status to fail it with."""
    state = types.SimpleNamespace(asked=[], before=lambda body: None, propose=None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.asked.append(body)
            status, messages = state.before(body) or 200, body["messages"]
            if body["model"] == "proposer":
                said = {"content": json.dumps(state.propose(json.loads(messages[1]["content"])))}
            else:
                said = act(messages)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [{"message": said}]}).encode())

        def log_message(self, *arguments):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield state
        finally:
            server.shutdown()
