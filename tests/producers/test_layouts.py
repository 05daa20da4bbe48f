"""Each format in each way that files arrange experts: whole, and as ranks' parts."""

import itertools
import json
import tempfile
import unittest
from pathlib import Path

import billfish
import torch
from safetensors.torch import load_file, save_file
from test_families import TOLERANCE, program

# The gate's rows end inside a block of 128, and no rank's part starts with one.
HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 192, 3, 2
MLP = "model.layers.0.mlp."
SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "num_experts_per_tok": TOP_K, "num_experts": EXPERTS}
QWEN3 = {"model_type": "qwen3_moe", "moe_intermediate_size": WIDTH, **SIZES}
GPT_OSS = {"model_type": "gpt_oss", "intermediate_size": WIDTH, **SIZES}
E2M1 = torch.tensor([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def scaled(values, scales, rows, columns):
    """Blocks may be ragged."""
    return (
        values
        * torch.kron(scales.float().contiguous(), torch.ones(rows, columns))[: len(values), : values.shape[1]]
    )


def nibbles(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), codes


def e4m3(n, k):
    return torch.randn(n, k).to(torch.float8_e4m3fn)


def floats(*shape):
    return (torch.rand(shape) + 0.25) / 16


# Each gives a random matrix's tensors by their last names, and its weights.


def plain(n, k, dtype=torch.bfloat16):
    weights = (torch.randn(n, k) / 16).bfloat16().to(dtype)
    return {"weight": weights}, weights.float()


def mxfp4(n, k, wide=False):
    (values, codes), exponents = nibbles(n, k), torch.randint(-7, -3, (n, k // 32))
    scales = (2.0**exponents).bfloat16() if wide else (exponents + 127).byte()
    return {"weight": values, "weight_scale": scales}, scaled(E2M1[codes], 2.0**exponents, 1, 32)


def nvfp4(n, k, dtype=torch.float8_e4m3fn):
    (values, codes), scales = nibbles(n, k), (floats(n, k // 16) * 8).to(torch.float8_e4m3fn).to(dtype)
    outer = floats().to(torch.float32 if dtype.itemsize == 1 else dtype)
    tensors = {"weight": values, "weight_scale": scales, "weight_scale_2": outer}
    return tensors, scaled(E2M1[codes], scales, 1, 16) * outer.float()


def fp8(n, k, rows=128, columns=128):
    values, scales = e4m3(n, k), floats(-(n // -rows), -(k // -columns))
    return {"weight": values, "weight_scale_inv": scales}, scaled(values.float(), scales, rows, columns)


def mxfp8(n, k, wide=False):
    values, exponents = e4m3(n, k), torch.randint(-6, -2, (n, k // 32))
    scales = 2.0**exponents if wide else (exponents + 127).byte()
    return {"weight": values, "weight_scale": scales}, scaled(values.float(), 2.0**exponents, 1, 32)


def int4(n, k, group=64):
    (values, codes), scales = nibbles(n, k), (floats(n, -(k // -group)) / 4).half()
    tensors = {"weight_packed": values.view(torch.int32), "weight_scale": scales}
    return tensors, scaled(codes - 8.0, scales, 1, group)


def gptq(n, k, zeros=0x77777777):
    """Its down projection's last group is cut short."""
    tensors, weights = int4(n, k, 128)
    scales = tensors["weight_scale"].T
    extras = {"qzeros": torch.full((len(scales), n // 8), zeros).int(), "g_idx": torch.arange(k).int() // 128}
    return {"qweight": tensors["weight_packed"].T, "scales": scales, **extras}, weights


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
FORMATS = {
    "bf16": plain,
    "bf16 saved as f16": lambda n, k: plain(n, k, torch.float16),
    "mxfp4": mxfp4,
    "mxfp4 with bf16 scales": lambda n, k: mxfp4(n, k, wide=True),
    "nvfp4": nvfp4,
    "nvfp4 with bf16 scales": lambda n, k: nvfp4(n, k, torch.bfloat16),
    "fp8_block": fp8,
    "fp8_block with one scale": lambda n, k: fp8(n, k, n, k),
    "fp8_row": lambda n, k: fp8(n, k, 1, k),
    "mxfp8": mxfp8,
    "mxfp8 with f32 scales": lambda n, k: mxfp8(n, k, wide=True),
    "int4": int4,
    "int4 by rows": lambda n, k: int4(n, k, k),
}


class Layer:
    """Random experts, the tensors that hold them, and their output in float32."""

    def __init__(self, make, config=QWEN3, *, joined=False, stacked=False, inputs_first=False):
        torch.manual_seed(0)
        self.config, self.gpt_oss = dict(config), config is GPT_OSS
        self.tensors = {MLP + "gate.weight": plain(EXPERTS, HIDDEN)[0]["weight"]}
        if self.gpt_oss:
            self.tensors[MLP + "router.bias"] = torch.zeros(EXPERTS)
        shapes = {"gate_up": 2 * WIDTH} if joined else {"gate": WIDTH, "up": WIDTH}
        shapes = {role: (rows, HIDDEN) for role, rows in shapes.items()} | {"down": (HIDDEN, WIDTH)}
        self.dense = {}
        for role, shape in shapes.items():
            parts, weights = zip(*(make(*shape) for _ in range(EXPERTS)), strict=True)
            biases = torch.randn(EXPERTS, shape[0]) * self.gpt_oss
            self.dense[role] = torch.stack(weights), biases
            if self.gpt_oss:
                parts = [each | {"bias": bias} for each, bias in zip(parts, biases, strict=True)]
            for last in parts[0]:
                each = [part[last] for part in parts]
                if not stacked:
                    self.tensors |= {f"{MLP}experts.{e}.{role}_proj.{last}": each[e] for e in range(EXPERTS)}
                    continue
                stack = torch.stack(each)
                name = f"{MLP}experts.{role}_proj_{last}".removesuffix("_weight")
                self.tensors[name] = stack.mT if inputs_first and stack.dim() == 3 else stack

    def output(self, x, ids, weights):
        def project(role, inputs):
            return inputs @ self.dense[role][0].mT + self.dense[role][1][:, None]

        if "gate_up" in self.dense:
            both = project("gate_up", x)
            gate, up = (both[..., 0::2], both[..., 1::2]) if self.gpt_oss else both.chunk(2, -1)
        else:
            gate, up = project("gate", x), project("up", x)
        if self.gpt_oss:
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        every = project("down", gate * torch.sigmoid(gate * (1.702 if self.gpt_oss else 1)) * up)
        return (every[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


class Layouts(unittest.TestCase):
    def write(self, layer):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(layer.config))
        save_file(
            {name: each.contiguous().clone() for name, each in layer.tensors.items()},
            folder / "model.safetensors",
        )
        return folder

    def expect_rows(self, actual, expected):
        self.assertLessEqual(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item(), TOLERANCE)

    def expect(self, layer, format):
        folder, x = self.write(layer), torch.randn(8, HIDDEN).bfloat16()
        report = program("inspect", folder, "--json")
        self.assertEqual(report.returncode, 0, report.stderr)
        self.assertEqual(json.loads(report.stdout)["expert_format"], format)
        whole = billfish.load_moe(folder, 0, device="cpu")
        expected = layer.output(x.float(), *whole.router(x))
        self.expect_rows(whole(x).float(), expected)
        shares = [{"tensor_parallel": (t, 2), "expert_parallel": (e, 2)} for t in range(2) for e in range(2)]
        ranks = [billfish.load_moe(folder, 0, device="cpu", **share) for share in shares]
        self.expect_rows(sum(rank(x).float() for rank in ranks), expected)

    def expect_refusal(self, layer, words):
        folder = self.write(layer)
        self.assertRaisesRegex(billfish.UnsupportedError, words, billfish.load_moe, folder, 0, device="cpu")
        report = program("inspect", folder)
        self.assertEqual(report.returncode, 1)
        self.assertRegex(report.stderr, words)

    def test_every_format_in_every_arrangement(self):
        stacks = [{}, {"stacked": True}, {"stacked": True, "inputs_first": True}]
        ways = [(QWEN3, False), (QWEN3, True), (GPT_OSS, True)]
        for (name, make), stack, (config, joined) in itertools.product(FORMATS.items(), stacks, ways):
            with self.subTest(name, family=config["model_type"], joined=joined, **stack):
                self.expect(Layer(make, config, joined=joined, **stack), name.split()[0])

    def test_steps_own_names(self):
        layer = Layer(fp8, stacked=True)
        layer.config |= {"model_type": "step3p5", "moe_layers_enum": "0", "share_expert_dim": WIDTH}
        layer.tensors[MLP + "router_bias"] = torch.zeros(EXPERTS)
        for role in ("gate", "up", "down"):
            layer.tensors[f"{MLP}{role}_proj.weight"] = layer.tensors.pop(f"{MLP}experts.{role}_proj")
            layer.tensors[f"{MLP}{role}_proj.weight_scale_inv"] = layer.tensors.pop(
                f"{MLP}experts.{role}_proj_weight_scale_inv"
            )
            layer.tensors[f"model.layers.0.share_expert.{role}_proj.weight"] = torch.zeros(
                layer.dense[role][0].shape[1:]
            ).bfloat16()
        layer.tensors = {name.replace(".mlp.", ".moe."): each for name, each in layer.tensors.items()}
        self.expect(layer, "fp8_block")

    def test_a_joined_gate_and_up_may_each_have_a_global_scale(self):
        layer, name = Layer(nvfp4, joined=True, stacked=True), f"{MLP}experts.gate_up_proj_weight_scale_2"
        layer.tensors[name] = layer.tensors[name][:, None] * torch.tensor([1, 2])
        layer.dense["gate_up"][0][:, WIDTH:] *= 2
        self.expect(layer, "nvfp4")

    def test_gptq(self):
        for zeros, version in ((0x77777777, "gptq"), (0x88888888, "gptq_v2")):
            layer = Layer(lambda n, k, zeros=zeros: gptq(n, k, zeros))
            layer.config["quantization_config"] = GPTQ | {"checkpoint_format": version}
            layer.tensors[f"{MLP}experts.0.up_proj.bias"] = torch.zeros(WIDTH).half()
            self.expect(layer, "int4")

    def test_gptq_tensors_that_change_the_product_are_refused_whatever_the_config_says(self):
        awq = {"qweight": torch.ones(HIDDEN, WIDTH // 8).int()}
        cases = {
            "zero points": {"qzeros": torch.full((2, WIDTH // 8), 0x77777877).int()},
            "reordered groups": {"g_idx": torch.arange(HIDDEN).int() % 2},
            "not 4 bits wide": {"qzeros": torch.ones(2, WIDTH // 4).int()},
            "no bias there": {"bias": torch.ones(WIDTH)},
            "AWQ": awq,
        }
        for (words, parts), role in itertools.product(cases.items(), ("gate", "up")):
            layer = Layer(gptq)
            layer.config["quantization_config"] = GPTQ
            layer.tensors |= {f"{MLP}experts.0.{role}_proj.{last}": each for last, each in parts.items()}
            self.expect_refusal(layer, words)

    def test_a_quantised_router_is_refused_by_name(self):
        layer = Layer(int4)
        del layer.tensors[MLP + "gate.weight"]
        layer.tensors |= {f"{MLP}gate.{last}": each for last, each in int4(EXPERTS, HIDDEN)[0].items()}
        self.expect_refusal(layer, "gate.weight_packed, but a router must not be quantised")

    def test_narrowing_is_exact_or_refused(self):
        for name, last, kind in (
            ("bf16 saved as f16", "weight", "BF16"),
            ("mxfp4 with bf16 scales", "weight_scale", "e8m0"),
            ("nvfp4 with bf16 scales", "weight_scale", "e4m3"),
            ("mxfp8 with f32 scales", "weight_scale", "e8m0"),
        ):
            layer = Layer(FORMATS[name])
            tensor = layer.tensors[f"{MLP}experts.0.down_proj.{last}"]
            tensor[3, 1] = 1 + torch.finfo(tensor.dtype).eps
            self.expect_refusal(layer, f"down_proj.{last} .* {kind} cannot hold")

    def test_copies_live_as_long_as_weights_in_place(self):
        layer = Layer(mxfp4, joined=True, stacked=True, inputs_first=True)
        for flags in (["--weights-in-place"], ["--tensor-parallel", "1/2", "--expert-parallel", "1/3"]):
            report = program("check", self.write(layer), *flags)
            self.assertEqual(report.returncode, 0, report.stdout + report.stderr)

    def test_only_the_routed_experts_of_kimi_k3_run(self):
        layer, x = Layer(mxfp4), torch.randn(8, HIDDEN).bfloat16()
        text = layer.config | {
            "hidden_size": 2 * HIDDEN,
            "routed_expert_hidden_size": HIDDEN,
            "first_k_dense_replace": 0,
        }
        text |= {"hidden_act": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 2.0}
        layer.config = {"model_type": "kimi_k3", "text_config": text | {"model_type": "kimi_linear"}}
        layer.tensors[MLP + "routed_expert_norm.weight"] = torch.ones(HIDDEN)
        folder = self.write(layer)
        self.assertEqual(program("check", folder).returncode, 0)
        save_file({"hidden_states": x}, folder / "in")
        report = program("run", folder, "--layer", 0, "--input", folder / "in", "--output", folder / "out")
        self.assertIn("drawn at random", report.stderr)
        result = load_file(folder / "out")
        gate, up, down = (layer.dense[role][0].mT for role in ("gate", "up", "down"))
        gate, up = x.float() @ gate, x.float() @ up
        every = (0.5 * (gate / 0.5).tanh() * gate.sigmoid() * 2 * (up / 2).tanh()) @ down
        chosen = every[result["topk_ids"], torch.arange(len(x))[:, None]]
        self.expect_rows(result["output"].float(), (chosen * result["topk_weights"][..., None]).sum(1))
