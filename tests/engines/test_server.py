"""`BILLFISH_ENABLE=1 lmdeploy serve api_server` on a random DeepSeek-V4, on a GPU that looks like an A100."""

import collections
import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plain
import sums
import torch
import v4_models
from server import Server
from triton_kernels import EXPECTED
from v4_oracle import EXACT, Oracle, Rounding, row_errors

VOCABULARY = 512
CHUNK = 1000  # not a multiple of 128, so chunks end inside a compressor's group
CONTEXT = 6000
SELECTS = 4 * 513  # the length from which the top-k leaves entries out
# What any engine with these caches rounds. That moves a row of logits by 3 to 5%, and a wrong top-k by 15%.
ROUNDED = Rounding(activations=True, keys=True, indexer="fp8")


def model():
    """Every kind of layer. Each token takes all experts, since HTTP does not say how a near tie fell."""
    return v4_models.published(
        num_hidden_layers=4,
        compress_ratios=(0, 4, 128, 4),
        index_topk=512,
        num_experts_per_tok=8,
        tokenizer=True,
    )


def prompt(length, seed):
    return v4_models.tokens(length, seed).tolist()


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


class ServerCase(unittest.TestCase):
    @classmethod
    def start(cls, *options, **variables):
        """BILLFISH_TEST_LOGS names a folder in which the server's log is kept."""
        log = Path(os.environ.get("BILLFISH_TEST_LOGS", cls.scratch), f"{cls.__name__}.log")
        cls._triton_log = cls.scratch / "triton"
        variables["BILLFISH_TEST_TRITON_LOG"] = str(cls._triton_log)
        options += ("--num-gpu-blocks", 1024)  # by default, the cache would fill the GPU
        cls.server = cls._stack.enter_context(Server(model(), log, *options, **variables))
        cls.name = cls.server.answer("/v1/models")["data"][0]["id"]

    @classmethod
    def setUpClass(cls):
        cls._stack = contextlib.ExitStack()
        cls.addClassCleanup(cls._stack.close)
        cls.scratch = Path(cls._stack.enter_context(tempfile.TemporaryDirectory()))

    def report(self, *options):
        output = self.scratch / "report.md"
        command = [sys.executable, "-m", "billfish.report", self.server.url, "--output", output, *options]
        variables = {"HF_HOME": str(self.scratch), "HF_HUB_OFFLINE": "1", "BILLFISH_BACKEND": "sm80"}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        print(report := output.read_text())
        return report

    def tearDown(self):
        compiled = set(self._triton_log.read_text().split())
        self.assertIn("_add_kernel", compiled)
        self.assertEqual(compiled - EXPECTED, set(), "test_triton.py does not compile these for each card")

    @classmethod
    def chat_body(cls, text, **settings):
        body = {"model": cls.name, "messages": [{"role": "user", "content": text}], "max_tokens": 8}
        return body | {"ignore_eos": True} | settings


@plain.needs_gpu
class Answers(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.start(
            *("--session-len", CONTEXT, "--max-prefill-token-num", CHUNK, "--logprobs-mode", "raw_logits"),
            *("--max-batch-size", 16, "--enable-prefix-caching", "--prefix-cache-state-budget", 8),
        )
        cls.oracles = [Oracle(model(), rounding, "cuda") for rounding in (EXACT, ROUNDED)]

    def generate(self, tokens, count=12):
        """The greedy tokens, and the logits from which each was chosen."""
        body = {"input_ids": tokens, "max_tokens": count, "top_k": 1, "ignore_eos": True}
        answer = self.server.answer(
            "/generate", body | {"return_logprob": True, "top_logprobs_num": VOCABULARY}
        )
        rows = answer["meta_info"]["output_top_logprobs"]
        logits = torch.tensor([[value for value, _ in sorted(row, key=lambda pair: pair[1])] for row in rows])
        self.assertEqual(logits.shape, (count, VOCABULARY))
        return answer["output_ids"], logits

    def assert_as_the_oracle(self, tokens, generated, logits):
        """The error must be like that of rounding alone. Returns the most that a row may have."""
        exact, rounded = (
            each.run(tokens + generated[:-1]).logits[len(tokens) - 1 :] for each in self.oracles
        )
        errors, usual = row_errors(logits, exact), row_errors(rounded, exact)
        print(f"After {len(tokens)} tokens the mean error is {errors.mean():.4f}, beside {usual.mean():.4f}")
        self.assertLess(errors.mean(), 1.25 * usual.mean(), errors)
        self.assertLess(errors.max(), 1.5 * usual.max(), errors)
        return 1.5 * usual.max().item()

    def cached_tokens(self, above=-1):
        """The server counts a request a little after it has answered."""
        for _ in range(50):
            if (count := self.server.metric("cached_tokens_total")) > above:
                break
            time.sleep(0.1)
        return count

    def test_decoding_crosses_the_window_a_block_and_the_start_of_selection(self):
        for length in (1, 122, 250, SELECTS - 6):
            tokens = prompt(length, seed=length)
            self.assert_as_the_oracle(tokens, *self.generate(tokens))

    def test_a_long_prompt_goes_in_chunks(self):
        tokens = prompt(4 * CHUNK + 93, seed=1)
        self.assert_as_the_oracle(tokens, *self.generate(tokens))

    def test_requests_at_once_get_what_each_gets_alone(self):
        """More than a batch holds, ending at different steps, so that graphs are padded and slots reused."""
        lengths = [3 + 61 * number for number in range(19)] + [SELECTS + 500, SELECTS + 901]
        jobs = [(prompt(length, seed=100 + length), 8 + length % 23) for length in lengths]
        together = at_once(lambda job: self.generate(*job), jobs)
        for (tokens, count), (generated, logits) in zip(jobs, together, strict=True):
            limit = self.assert_as_the_oracle(tokens, generated, logits)
            # A batch's size changes the order of sums. After a near tie the two texts rightly part.
            alone, own_logits = self.generate(tokens, count)
            shared = len(os.path.commonprefix([alone, generated])) + 1
            self.assertLess(row_errors(logits[:shared], own_logits[:shared]).max().item(), limit)

    def test_a_request_resumes_from_a_cached_prefix(self):
        # LMDeploy keeps a sequence's state where a prefill ends: here inside a compressor's group.
        prefix = prompt(9 * 256 + 7, seed=2)
        self.generate(prefix, 1)
        self.generate(prompt(300, seed=3))  # another request has the state's slot in between
        for seed, more in enumerate((1, 130, CHUNK + 2)):
            before, tokens = self.cached_tokens(), prefix + prompt(more, seed=4 + seed)
            self.assert_as_the_oracle(tokens, *self.generate(tokens))
            self.assertEqual(self.cached_tokens(above=before) - before, len(prefix))

    def test_the_report_says_what_does_not_fit(self):
        report = self.report("--only", "needles")
        self.assertRegex(report, r"4K \| 0 of 3 found.*\n.*32K \| Does not fit.*\n.*128K \| Does not fit")

    def test_a_bad_request_gets_an_error_and_the_server_lives(self):
        for path, body in [
            ("/v1/chat/completions", b'{"model": '),
            ("/v1/chat/completions", self.chat_body("Hello", model="another")),
            ("/v1/chat/completions", self.chat_body("Hello", messages=[])),
            ("/v1/chat/completions", self.chat_body("Hello", temperature=-1)),
            ("/v1/chat/completions", self.chat_body("a" * CONTEXT)),
            ("/generate", {"input_ids": []}),
            ("/generate", {"input_ids": [5, VOCABULARY, 6]}),
            ("/generate", {"input_ids": [5, -7, 6]}),
        ]:
            with self.subTest(body=str(body)[:200]):
                status, text = self.server.request(path, body)
                self.assertIn(status, range(400, 500), text)
        self.assertTrue(self.server.is_healthy())
        tokens = prompt(40, seed=8)
        self.assert_as_the_oracle(tokens, *self.generate(tokens))


@plain.needs_gpu
class Kernels(ServerCase):
    """LMDeploy's own profiler sees every kernel from the end of the warm-up to the server's exit."""

    STEPS = 24

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.start(
            *("--max-batch-size", 16),
            LMDEPLOY_PROFILE_CUDA="1",
            LMDEPLOY_PROFILE_OUT_PREFIX=str(cls.scratch / "profile"),
        )
        bodies = [
            cls.chat_body("a" * 3000, temperature=0, max_tokens=cls.STEPS),
            cls.chat_body("Hello", temperature=1),
            cls.chat_body("Hello", temperature=0.7, top_p=0.9, top_k=40, min_p=0.01, repetition_penalty=1.1),
            cls.chat_body("Hello", response_format={"type": "regex_schema", "regex_schema": "[0-9]{20}"}),
        ]
        cls.answers = at_once(lambda body: cls.server.answer("/v1/chat/completions", body), bodies)
        cls.server.stop()
        events = json.loads(gzip.decompress((cls.scratch / "profile0.json.gz").read_bytes()))["traceEvents"]
        replays = {
            each["args"]["correlation"] for each in events if "cudaGraphLaunch" in each.get("name", "")
        }
        kernels = [each for each in events if each.get("cat") == "kernel"]
        cls.kernels = collections.Counter(each["name"] for each in kernels)
        cls.in_graphs = collections.Counter(
            each["name"] for each in kernels if each["args"]["correlation"] in replays
        )
        cls.replays = len(replays)
        print(
            *(f"{count} {cls.in_graphs[name]} {name[:200]}" for name, count in cls.kernels.items()), sep="\n"
        )

    def test_one_line_says_what_runs_where(self):
        lines = re.findall("Billfish: .*", self.server.log.read_text())
        self.assertEqual(len(lines), 1, lines)
        self.assertIn("sm80", lines[0])

    def test_each_kind_of_sampling_answers(self):
        self.assertEqual([each["usage"]["completion_tokens"] for each in self.answers], [self.STEPS, 8, 8, 8])
        self.assertRegex(self.answers[3]["choices"][0]["message"]["content"], "^[0-9]{8}$")

    def test_decoding_replays_graphs_that_hold_our_kernels(self):
        self.assertGreaterEqual(self.replays, self.STEPS - 1)
        for operation in ("attention", "hyper", "compress", "topk", "indexer"):
            self.assertTrue(
                any(re.search(f"billfish::.*{operation}", name) for name in self.in_graphs), operation
            )

    def test_every_other_kernel_is_ours_for_sm80_or_torchs(self):
        ours = {name for name in self.kernels if "billfish::" in name}
        self.assertTrue(ours)
        self.assertEqual([name for name in ours if re.search("sm(89|90|120)::", name)], [])
        torchs = r"\bat::|at_cuda_detail::|softmax_warp|^mem(cpy|set)|cublas|cutlass|nvjet_|_xmma_|gemv"
        others = self.kernels.keys() - ours - EXPECTED
        self.assertEqual([name for name in others if not re.search(torchs, name)], [])


@plain.needs_gpu
class Report(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.start()

    def test_every_part_runs_against_a_server_with_the_default_settings(self):
        report = self.report("--gsm8k-data", sums.write(self.scratch, problems=2))
        # A random model knows no answer.
        for row in (
            r"1 stream \| .* for each",
            r"16 streams \| .* for each",
            r"Prefill of 64K \| .* s for 65,\d{3} tokens",
            r"GSM8K \| 0.00% \(0 of 2\)",
            r"Needles at 128K \| 0 of 3 found, in prompts of 128,\d{3}",
            r"Versions \| .*torch \d.*lmdeploy 0.18.0",
            r"GPUs and driver\n\n.*driver_version.*\n +0, NVIDIA",
            r"doctor --full --device cuda:0 \| Passed",
        ):
            self.assertRegex(report, row)


if __name__ == "__main__":
    unittest.main()
