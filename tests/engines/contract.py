"""What every engine's layers must do on Billfish. A subclass says how to build, load and run one."""

import functools
import importlib.metadata
import os
import sys
import tempfile
import unittest.mock
from dataclasses import replace
from pathlib import Path

import billfish
import plain
import tiny_models
import tomllib
import torch
from billfish.engines import announce_once, policy, releases
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HIDDEN, WIDTH, EXPERTS, TOP_K = 512, 256, 8, 2
scratch = tempfile.TemporaryDirectory()
# The tolerances are for this. On a GPU the default would be the engine's arithmetic.
os.environ["BILLFISH_ACTIVATIONS"] = "exact"


def require_release(engine):
    if (found := importlib.metadata.version(engine)) not in (tested := releases.ENGINES[engine].tested):
        raise RuntimeError(f"these tests are for {engine} {' or '.join(tested)}, but {found} is installed")


def publish_entry_points():
    """As installing the wheel does, so that the engine finds the plugin by itself."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    folder = Path(scratch.name, "billfish-0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Name: billfish\nVersion: 0\n")
    groups = [
        f"[{group}]\nbillfish = {each['billfish']}\n" for group, each in project["entry-points"].items()
    ]
    (folder / "entry_points.txt").write_text("".join(groups))
    sys.path.append(scratch.name)


@functools.cache
def tiny_model(model_type):
    return tiny_models.write(model_type, Path(scratch.name, model_type))


def settings(**variables):
    return unittest.mock.patch.dict(
        os.environ, {f"BILLFISH_{name}": each for name, each in variables.items()}
    )


def on_card(capability):
    """Billfish is told that it has such a card, and still runs on the device that there is."""
    return unittest.mock.patch.object(policy, "capability", lambda: capability)


def switched_on():
    """With BILLFISH_ENABLE=1 and nothing else."""
    return settings(ENABLE="1", LAYERS="", ACTIVATIONS="")


def held_bytes(layer):
    memories = [each.untyped_storage() for each in (*layer.parameters(), *layer.buffers())]
    return sum({each.data_ptr(): each.nbytes() for each in memories}.values())


def interleaved(experts, part):
    """A tensor of gpt-oss's gates and ups, and the same of its downs."""
    gate, up, down = (
        torch.stack(
            [getattr(weight, part).view(torch.bfloat16 if part == "bias" else torch.uint8) for weight in role]
        )
        for role in zip(*experts, strict=True)
    )
    return torch.stack([gate, up], dim=2).flatten(1, 2), down


class Layer(plain.Case):
    """`build()` makes an empty layer, `load(layer, weights)` fills it, and `update` does that again."""

    def setUp(self):
        super().setUp()
        self.enterContext(torch.inference_mode())

    def loaded(self, weights):
        layer = self.build()
        self.load(layer, weights)
        return layer

    def stored_bytes(self, weights):
        """A CPU keeps a float32 scale for each 32 of INT4's values, where these have a bf16 for each 64."""
        return self.published_bytes(weights) * (20 / 17 if (self.format, DEVICE) == ("int4", "cpu") else 1)

    def logged(self, action):
        announce_once.cache_clear()
        with self.assertLogs("billfish") as logs:
            action()
        return "\n".join(logs.output)

    def test_it_is_announced_and_matches_float64(self):
        announce_once.cache_clear()
        weights = self.random()
        with self.assertLogs("billfish") as logs:
            layer = self.loaded(weights)
        self.assertRegex(
            logs.output[0], f"run on {'cpu' if DEVICE == 'cpu' else 'sm'}.* with exact activations"
        )
        for tokens in (1, 7, 300):
            inputs = self.inputs(tokens)
            self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(weights, *inputs))

    def test_fp8_activations_are_a_setting(self):
        weights, inputs = self.random(), self.inputs(64)
        with settings(ACTIVATIONS="fp8"):
            rounded = self.run_layer(self.loaded(weights), *inputs)
        self.assert_rows_close(rounded, self.expected(weights, *inputs), 0.12)
        is_exact = torch.equal(rounded, self.run_layer(self.loaded(weights), *inputs))
        with settings(ACTIVATIONS="fp8"):
            self.assertEqual(is_exact, "with exact" in self.logged(lambda: self.loaded(weights)))
        if self.format in ("mxfp4", "fp8_block", "nvfp4"):
            self.assertEqual(is_exact, self.format == "nvfp4")

    def test_bad_settings_are_named(self):
        for name in ("ACTIVATIONS", "LAYERS"):
            with settings(**{name: "fp4"}), self.assertRaisesRegex(ValueError, f"BILLFISH_{name} is 'fp4'"):
                self.loaded(self.random())

    def test_no_tokens(self):
        self.assertEqual(len(self.run_layer(self.loaded(self.random()), *self.inputs(0))), 0)

    def test_there_is_one_copy_of_the_weights(self):
        weights = self.random()
        self.assertLess(held_bytes(self.loaded(weights)), 1.1 * self.stored_bytes(weights))

    def test_a_state_dict_holds_what_was_loaded_and_loads_again(self):
        a, inputs = self.random(), self.inputs(9)
        unpacked, served, other = self.build(), self.loaded(a), self.loaded(self.random())
        self.write_all(unpacked, a)
        self.assert_same_bytes(served.state_dict(), unpacked.state_dict())
        other.load_state_dict(served.state_dict())
        self.assertTrue(torch.equal(self.run_layer(other, *inputs), self.run_layer(served, *inputs)))

    def write_all(self, layer, weights):
        self.write(layer, weights)

    def test_weights_a_b_a(self):
        """On a GPU, through a graph that was captured before the updates."""
        a, b, inputs = self.random(), self.random(), self.inputs(9)
        layer = self.loaded(a)
        first = self.run_layer(layer, *inputs).clone()
        if DEVICE == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                output = self.run_layer(layer, *inputs)

        def run():
            if DEVICE == "cpu":
                return self.run_layer(layer, *inputs)
            graph.replay()
            return output

        places = {each.untyped_storage().data_ptr() for each in layer.parameters()}
        self.update(layer, b)
        self.assert_rows_close(run(), self.expected(b, *inputs))
        self.update(layer, a)
        self.assertTrue(torch.equal(run(), first))
        self.assertEqual({each.untyped_storage().data_ptr() for each in layer.parameters()}, places)


class Experts(Layer):
    format, bias, gating = "mxfp4", False, {"limit": 10.0}
    width = WIDTH

    def random(self):
        return [plain.random_expert(self.format, HIDDEN, self.width, self.bias) for _ in range(EXPERTS)]

    def published_bytes(self, experts):
        return sum(
            each.nbytes for expert in experts for weight in expert for each in weight.tensors().values()
        )

    def inputs(self, tokens):
        """Large enough for the clamps to matter."""
        rows = (8 * torch.randn(tokens, HIDDEN)).to(DEVICE, torch.bfloat16)
        ids = torch.rand(tokens, EXPERTS).argsort()[:, :TOP_K].contiguous()
        return rows, ids.to(DEVICE), (torch.rand(tokens, TOP_K) + 0.5).to(DEVICE)

    def expected(self, experts, rows, ids, weights):
        return plain.experts(experts, None, rows, ids, weights, **self.gating)


class Linear(Layer):
    """Two projections that load apart and run as one, as a gate and an up do."""

    format, e8m0 = "fp8_block", False

    def random(self):
        def part():
            values = plain.random_weight("bf16", WIDTH, HIDDEN, bias=True)
            return replace(
                billfish.quantize(values.values, "fp8_block", power_of_two_scales=self.e8m0), bias=values.bias
            )

        return [part(), part()]

    def published_bytes(self, parts):
        return sum(each.nbytes for weight in parts for each in weight.tensors().values())

    def inputs(self, tokens):
        return (torch.randn(tokens, HIDDEN).to(DEVICE, torch.bfloat16),)

    def expected(self, parts, rows):
        return torch.cat([plain.linear(weight, rows) for weight in parts], dim=-1)

    def test_it_compiles_whole(self):
        layer, (rows,) = self.loaded(self.random()), self.inputs(5)
        torch.compiler.reset()
        compiled = torch.compile(
            lambda rows: self.run_layer(layer, rows), fullgraph=True, backend="aot_eager"
        )
        self.assertTrue(torch.equal(compiled(rows), self.run_layer(layer, rows)))


class Published:
    """Of a `checkpoint`, which is one of checkpoints.CHECKPOINTS."""

    format = property(lambda self: self.checkpoint.format)


class PublishedExperts(Published, Experts):
    width = property(lambda self: WIDTH if self.format == "fp8_block" else 128)  # two ranks' worth of blocks

    @classmethod
    @functools.cache
    def pool(cls, width):
        """Quantising takes longer than the tests do."""
        shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
        return [
            billfish.Expert(*(cls.checkpoint.random(*each) for each in shapes)) for _ in range(2 * EXPERTS)
        ]

    def random(self):
        return [self.pool(self.width)[number] for number in torch.randperm(2 * EXPERTS)[:EXPERTS]]


class PublishedLinear(Published, Linear):
    def random(self):
        return [
            replace(self.checkpoint.random(WIDTH, HIDDEN), bias=torch.randn(WIDTH).bfloat16()) for _ in "ab"
        ]

    def test_ranks_by_columns_add_up(self):
        """`by_columns(rank)` builds a rank's half of a row-parallel layer."""
        weight, (rows,) = self.checkpoint.random(WIDTH, HIDDEN), self.inputs(9)
        total = 0
        for rank, own in enumerate(rows.chunk(2, dim=-1)):
            layer = self.by_columns(rank)
            for name, tensor in self.checkpoint.tensors(weight).items():
                getattr(layer, name).weight_loader(getattr(layer, name), tensor)
            layer.quant_method.process_weights_after_loading(layer)
            total += layer.quant_method.apply(layer, own.contiguous()).float()
        self.assert_rows_close(total, plain.linear(weight, rows))


ACTIVATIONS = {
    "gelu": lambda g, u: functional.gelu(g) * u,
    "gelu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "step": lambda g, u: functional.silu(g).clamp(max=3) * u.clamp(-3, 3),
    "sloped": lambda g, u: g.clamp(max=3) * (0.5 * g.clamp(max=3)).sigmoid() * (u.clamp(-3, 3) + 1),
    "situ": lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 9 * (u / 9).tanh(),
    "relu2": lambda _, u: u.relu() ** 2,
    "on_input": lambda g, u: functional.silu(g) * u,
}


class Activations:
    """For experts whose `activations` are the engine's arguments for each of ACTIVATIONS."""

    def test_each_activation(self):
        for name, function in ACTIVATIONS.items():
            with self.subTest(name):
                experts, (rows, ids, weights) = self.random(), self.inputs(9)
                if name == "relu2":
                    experts = [each._replace(gate=None) for each in experts]
                layer = self.build(**self.activations[name])
                self.load(layer, experts)
                expected = 0
                for number, expert in enumerate(experts):
                    share = (weights.cpu().double() * (ids.cpu() == number)).sum(-1, keepdim=True)
                    x = rows.cpu().double() * (share if name == "on_input" else 1)
                    inner = function(expert.gate and plain.linear(expert.gate, x), plain.linear(expert.up, x))
                    expected += plain.linear(expert.down, inner) * (1 if name == "on_input" else share)
                self.assert_rows_close(self.run_layer(layer, rows, ids, weights), expected)
