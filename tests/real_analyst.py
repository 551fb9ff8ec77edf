"""A cold start on the shop whose analyst is a real OpenAI-compatible server. It is too slow for the default suite.

    pip install "transformers[serving]"
    pytest tests/real_analyst.py -s

TRANSFORMERS names the `transformers` program of another environment.
"""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import urllib3

from l2t.metrics.history import read_metrics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = os.environ.get("TRANSFORMERS", "transformers")
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([program, "serve", MODEL, *options]) as server:
        try:
            while not _answers(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _answers(address):
    try:
        return urllib3.request("GET", address, retries=False).status == 200
    except urllib3.exceptions.HTTPError:
        return False


def test_a_real_server_is_the_analyst(url, tmp_path):
    analyst = f"skills.analyst={{url: '{url}', model: {MODEL}, trial_turns: 1}}"
    small = ["train.steps=1", "train.prompts_per_step=1", "rollout.samples_per_prompt=2", "validation.every=0"]
    quiet = ["checkpoint.every=0", "logging.wandb=disabled", f"output_dir={tmp_path}"]
    command = [sys.executable, "-m", "l2t", "train", "shop_skills", "skills.bank=null", analyst, *small, *quiet]
    subprocess.run(command, check=True)
    cold_start = read_metrics(tmp_path)[0]
    assert (cold_start["skills/cards"], cold_start["faults/analyst_failures"]) == (2, 0)
    replies = [
        json.loads(line)["reply"] for line in (tmp_path / "skills/replies/step_0.jsonl").read_text().splitlines()
    ]
    print(*replies, sep="\n---\n")
    assert len(replies) >= 2 and all(replies)
