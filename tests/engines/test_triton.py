"""Runs LMDeploy's engine on the CPU as if on each card, and compiles each Triton kernel that it launches.

Triton assembles for the card, so this finds what as_sm80 cannot, such as an instruction of Hopper's.
"""

import asyncio
import functools
import multiprocessing
import os
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pretend_gpu
import torch
import triton
import triton.language as tl
import v4_models
import xgrammar
from billfish.engines.lmdeploy import enable
from lmdeploy import GenerationConfig, PytorchEngineConfig
from lmdeploy.messages import ResponseType
from lmdeploy.pytorch import envs
from lmdeploy.pytorch.check_env.triton_custom_add import custom_add
from lmdeploy.pytorch.engine import Engine
from lmdeploy.utils import get_logger
from triton.backends.compiler import GPUTarget
from triton_kernels import EXPECTED

# The most that a block may have, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 120: 99 * 1024}
SAMPLING = [
    {},
    {"do_sample": True, "top_k": 0},
    {"do_sample": True, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1, "logprobs": 2},
    {"response_format": {"type": "regex_schema", "regex_schema": "[0-9]+"}},
]


def compile_in_place_of_launching(capability):
    """The result gets the shared memory of each kernel, or the reason that it does not compile."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    shared_bytes, run = {}, triton.JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        try:
            compiled = run(kernel, *arguments, warmup=True, **options)
        except triton.TritonError as error:
            raise AssertionError(f"{kernel.__name__} does not compile for sm{capability}: {error}") from None
        shared_bytes[kernel.__name__] = max(compiled.metadata.shared, shared_bytes.get(kernel.__name__, 0))
        return compiled

    triton.JITFunction.run = only_compile
    return shared_bytes


async def serve(folder):
    """A prompt in chunks, and then requests at once that resume from it, with each kind of sampling."""
    limits = {"max_batch_size": 2, "num_gpu_blocks": 16, "session_len": 1024, "max_prefill_token_num": 200}
    features = {
        "enable_prefix_caching": True,
        "prefix_cache_state_budget": 2,
        "logprobs_mode": "raw_logprobs",
    }
    engine = Engine(str(folder), PytorchEngineConfig(**limits, **features))

    async def generate(session, tokens, settings):
        config = GenerationConfig(max_new_tokens=2, ignore_eos=True, **settings)
        outputs = [
            each async for each in engine.create_instance().async_stream_infer(session, tokens, config)
        ]
        assert outputs[-1].status == ResponseType.FINISH, outputs[-1]

    prompt = v4_models.tokens(270).tolist()
    await generate(0, prompt, {})
    await asyncio.gather(*(generate(n, [*prompt, n], each) for n, each in enumerate(SAMPLING, start=1)))


def kernels_of_a_server(capability, folder):
    pretend_gpu.install(capability)
    envs.fake_capture = True  # the model runs on a graph's buffers, in place of a replay
    envs.enable_check_env = False  # it would spawn a process, to call custom_add
    shared_bytes = compile_in_place_of_launching(capability)
    # xgrammar goes by the tensor's device, and takes this for a GPU's.
    xgrammar.apply_token_bitmask_inplace = functools.partial(
        xgrammar.apply_token_bitmask_inplace, backend="triton"
    )
    with pretend_gpu.OnCpu():
        enable()
        custom_add(torch.tensor([1, 2]), torch.tensor([3, 4]))
        asyncio.run(serve(folder))
    return shared_bytes


@triton.jit
def _narrow(source, target):
    tl.store(target, tl.load(source).to(tl.float8e4nv))


@triton.jit
def _wait_for_the_previous_grid():
    tl.extra.cuda.gdc_wait()


def launch(capability, name, *arguments):
    shared_bytes = compile_in_place_of_launching(capability)
    globals()[name][(1,)](*arguments)
    return shared_bytes


class Triton(unittest.TestCase):
    def apart(self, function, *arguments):
        """In a process of its own, since LMDeploy and Triton remember the card. A fork saves the imports."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(function, *arguments).result()

    @classmethod
    def setUpClass(cls):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        get_logger("lmdeploy").setLevel("ERROR")
        cache = tempfile.TemporaryDirectory()
        cls.addClassCleanup(cache.cleanup)
        os.environ["TRITON_CACHE_DIR"] = cache.name

    def test_what_a_server_launches_compiles_and_fits_on_each_card(self):
        folder = v4_models.published(tokenizer=True)
        for capability, limit in SHARED_BYTES.items():
            with self.subTest(capability=capability):
                shared_bytes = self.apart(kernels_of_a_server, capability, folder)
                self.assertEqual(set(shared_bytes), EXPECTED)
                self.assertLessEqual(max(shared_bytes.values()), limit, shared_bytes)

    def test_what_a_card_lacks_is_caught(self):
        tensors = torch.zeros(1), torch.zeros(1, dtype=torch.float8_e4m3fn)
        for lacks, has, *call in [(86, 89, "_narrow", *tensors), (89, 120, "_wait_for_the_previous_grid")]:
            self.assertIn(call[0], self.apart(launch, has, *call))
            with self.assertRaisesRegex(AssertionError, f"{call[0]} does not compile for sm{lacks}"):
                self.apart(launch, lacks, *call)


if __name__ == "__main__":
    unittest.main()
