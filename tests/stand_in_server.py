"""An OpenAI-compatible server on this machine, in front of a tiny real model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


class ModelServer(ThreadingHTTPServer):
    """`fault` gets each request's body and the reply, and may return a status and another reply."""

    def __init__(self, model, tokenizer, echoes=True, names=("/srv/private/tiny.gguf",)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.tokenizer, self.echoes, self.names = model.eval(), tokenizer, echoes, names
        self.url, self.seen, self.lock = f"http://127.0.0.1:{self.server_port}/v1", [], threading.Lock()
        self.fault = lambda body, reply: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that timed out has gone."""

    @torch.no_grad()
    def reply(self, body):
        if body.get("echo"):
            return self._echo(body["prompt"]) if self.echoes else None
        if "messages" in body:
            ids = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
        else:
            ids = self.tokenizer(body["prompt"])["input_ids"]
        said, reason = [], "length"
        while len(said) < body["max_tokens"]:
            token = int(self.model(torch.tensor([ids + said])).logits[0, -1].argmax())
            if token == self.tokenizer.eos_token_id:
                reason = "stop"
                break
            said.append(token)
        text = self.tokenizer.decode(said, skip_special_tokens=True)
        words = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        return {"choices": [{"finish_reason": reason, **words}], "usage": {"completion_tokens": len(said)}}

    def _echo(self, ids):
        log_probs = self.model(torch.tensor([ids])).logits[0].log_softmax(1)
        chosen = [*ids[1:], int(log_probs[-1].argmax())]
        logprobs = {
            "token_logprobs": [None, *(float(row[token]) for row, token in zip(log_probs, chosen, strict=True))],
            "top_logprobs": [None, *({"top": float(row.max())} for row in log_probs)],
        }
        return {"choices": [{"finish_reason": "length", "text": self.tokenizer.decode(ids), "logprobs": logprobs}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"id": name} for name in self.server.names]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body["authorization"], body["headers"] = self.headers["Authorization"], str(self.headers)
        with self.server.lock:
            self.server.seen.append(body)
            reply = self.server.reply(body)
        usual = (200, reply) if reply else (400, {"error": {"message": "echo is not supported"}})
        self._send(*self.server.fault(body, reply) or usual)

    def _send(self, status, reply):
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for header in {"Content-Type": "application/json", "Content-Length": len(content), "retry-after-ms": 1}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
