"""Stands in for vLLM's engine and server, sampling from a real model of their own.

It has what real vLLM lacks on a CPU (tests/real): sleep, and weights sent to a server. And it starts at once.
TRL's real `VLLMGeneration` and `VLLMClient` drive it. Only the NCCL transfer of weights is replaced.
"""

import copy
import json
import random
import sys
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
from peft import PeftModel
from trl import import_utils
from trl.generation import vllm_client, vllm_generation

from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.drawing import extend
from negotiation_trl.players.local.guide import vocabulary_of
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.players.local.sampler import Draft, Sampling


class Engine:
    """The calls of `vllm.LLM` that TRL makes."""

    def __init__(self, model="tiny", **settings):
        self.model, self.events, self.asleep, self.skew = load_weights(model), [], set(), 1.0
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine, self.model_executor = self, SimpleNamespace(driver_worker=runner)
        self._seeds, self._adapted, self._requests = random.Random(0), {}, {}
        self.chat, self._lock = ChatFormat(load_tokenizer(model)), threading.Lock()
        self.started = []  # each engine with its options

    def start(self, **options):
        self.started.append((Engine() if self.started else self, options))
        return self.started[-1][0]

    def add_lora(self, request):
        self.events.append("synced")
        self._adapted[request.lora_int_id] = PeftModel.from_pretrained(copy.deepcopy(self.model), request.lora_path)

    def remove_lora(self, number):
        del self._adapted[number]

    def add_request(self, name, prompt, parameters, lora_request):
        self._requests[name] = prompt, parameters, lora_request

    def step(self):
        """Finishes the oldest request."""
        name = next(iter(self._requests))
        prompt, parameters, adapter = self._requests.pop(name)
        model = adapter and self._adapted[adapter.lora_int_id]
        (output,) = self.generate([prompt], parameters | {"adapted": model}, use_tqdm=False)
        return [SimpleNamespace(request_id=name, finished=True, outputs=output.outputs)]

    def load_weights(self, named):
        assert "weights" not in self.asleep
        for name, weight in named:
            self.model.get_parameter(name).data.copy_(weight)

    def reset_prefix_cache(self):
        self.events.append("synced")

    def sleep(self, level):
        self.events.append("slept")
        self.asleep = {"weights", "kv_cache"}
        for parameter in self.model.parameters() if level == 2 else []:
            parameter.data.zero_()

    def wake_up(self, tags=("weights", "kv_cache")):
        self.asleep -= set(tags)

    def sample(
        self, prompts, n, temperature, max_tokens, stop_token_ids, adapted=None, structured_outputs=None, **others
    ):
        assert not self.asleep
        assert n == 1
        self.events.append("generated")
        drafts = [Draft(tuple(ids), random.Random(self._seeds.random()), max_tokens) for ids in prompts]
        for draft in drafts if structured_outputs else []:
            draft.guide = vocabulary_of(self.chat).guide(structured_outputs["grammar"])
        with self._lock:
            extend(adapted or self.model, drafts, Sampling(temperature * self.skew), stop_token_ids)
        for draft in drafts:
            draft.logprobs = [each or 0.0 for each in draft.logprobs]  # vLLM draws forced tokens too
        return drafts

    def generate(self, prompts, sampling_params, use_tqdm):
        def output(draft):
            pairs = zip(draft.ids, draft.logprobs, strict=True)
            logprobs = [{id_: SimpleNamespace(logprob=logprob, rank=1)} for id_, logprob in pairs]
            completion = SimpleNamespace(token_ids=draft.ids, logprobs=logprobs)
            return SimpleNamespace(prompt_token_ids=list(draft.context), outputs=[completion])

        if isinstance(sampling_params, list):
            return [self.generate([each], own, use_tqdm)[0] for each, own in zip(prompts, sampling_params, strict=True)]
        return list(map(output, self.sample([each["prompt_token_ids"] for each in prompts], **sampling_params)))


def serve(engine):
    """The routes of `vllm serve` that TRL's client uses."""

    def choice(draft):
        tokens = [f"token_id:{id_}" for id_ in draft.ids]
        top = [dict([pair]) for pair in zip(tokens, draft.logprobs, strict=True)]
        logprobs = {"tokens": tokens, "token_logprobs": draft.logprobs, "top_logprobs": top}
        return {"prompt_token_ids": draft.context, "token_ids": draft.ids, "logprobs": logprobs}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            config = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}
            self.respond({"data": [{"id": "tiny"}], "vllm_config": config})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
            if self.path == "/reset_prefix_cache":
                engine.reset_prefix_cache()
                self.respond({"success": True})
            else:
                assert self.path == "/v1/completions"
                self.respond({"choices": list(map(choice, engine.sample(body.pop("prompt"), **body)))})

        def respond(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


def install(monkeypatch, engine):
    for module in (import_utils, vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda **_: True)
    monkeypatch.setattr(vllm_generation, "LLM", engine.start, raising=False)
    parameters = SimpleNamespace(
        SamplingParams=dict, StructuredOutputsParams=dict, RequestOutputKind=SimpleNamespace(FINAL_ONLY=None)
    )
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", parameters)
    request = namedtuple("LoRARequest", ["lora_name", "lora_int_id", "lora_path"])
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=request))
    monkeypatch.setattr(vllm_generation, "SamplingParams", dict, raising=False)
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
    send = torch.no_grad()(lambda _, metadata, named: engine.load_weights(named))
    monkeypatch.setattr(vllm_client.VLLMClient, "update_named_params", send)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
