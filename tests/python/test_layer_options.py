"""What the families beyond DeepSeek, Qwen3 and gpt-oss need of Experts, against torch's own functions."""

import copy
import pickle

import billfish
import plain
import torch
from torch.nn import functional

HIDDEN, LATENT, WIDTH = 160, 64, 96

FUNCTIONS = {
    "geglu": ({}, lambda g, u: functional.gelu(g) * u),
    "geglu_tanh": ({}, lambda g, u: functional.gelu(g, approximate="tanh") * u),
    "step": ({"limit": 0.5}, lambda g, u: functional.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)),
    "gpt_oss": ({"slope": 3.0}, lambda g, u: g * (3 * g).sigmoid() * (u + 1)),
    "situ": (
        {"limit": 0.5, "up_limit": 2.0},
        lambda g, u: 0.5 * (g / 0.5).tanh() * g.sigmoid() * 2 * (u / 2).tanh(),
    ),
    "relu2": ({}, lambda _, u: u.relu() ** 2),
}


def swiglu(g, u):
    return functional.silu(g) * u


def through(expert, rows, function=swiglu):
    gate = expert.gate and plain.linear(expert.gate, rows)
    return plain.linear(expert.down, function(gate, plain.linear(expert.up, rows)))


def routed_sum(experts, rows, ids, weights, function=swiglu):
    shares = [(weights.cpu().double() * (ids.cpu() == number)).sum(-1, keepdim=True) for number in range(4)]
    return sum(share * through(each, rows, function) for share, each in zip(shares, experts, strict=True))


def mixed_expert(up, down, hidden, gated=True):
    first = plain.random_expert(up, hidden, WIDTH)
    return billfish.Expert(first.gate if gated else None, first.up, plain.random_weight(down, hidden, WIDTH))


class OnCpu(plain.ModuleCase):
    def everything(self, **options):
        """Nemotron's layer, with a gate on its shared expert too. Also gives what it must compute."""
        routed = [mixed_expert("nvfp4", "fp8_block", LATENT, gated=False) for _ in range(4)]
        shared = mixed_expert("fp8_block", "mxfp4", HIDDEN, gated=False)
        gate = plain.random_weight("bf16", 1, HIDDEN)
        latent = plain.random_weight("bf16", LATENT, HIDDEN), plain.random_weight("fp8_block", HIDDEN, LATENT)
        layer = billfish.Experts(
            routed,
            shared=shared,
            gating="relu2",
            shared_gate=gate,
            latent=latent,
            device=self.device,
            **options,
        )

        def expected(rows, ids, weights):
            relu2 = FUNCTIONS["relu2"][1]
            inner = routed_sum(routed, plain.linear(latent[0], rows), ids, weights, relu2)
            gated = plain.linear(gate, rows).sigmoid() * through(shared, rows, relu2)
            return plain.linear(latent[1], inner) + gated

        return layer, expected

    def test_each_activation_function(self):
        rows, routing = self.rows(9, HIDDEN), self.routing(9)
        for gating, (constants, function) in FUNCTIONS.items():
            routed = [mixed_expert("mxfp4", "mxfp4", HIDDEN, gating != "relu2") for _ in range(4)]
            layer = billfish.Experts(routed, gating=gating, device=self.device, **constants)
            with self.subTest(gating):
                self.assert_rows_close(layer(rows, *routing), routed_sum(routed, rows, *routing, function))

    def test_the_shared_expert_has_a_limit_of_its_own(self):
        shared, rows = plain.random_expert("bf16"), self.rows(5, HIDDEN)
        ids, weights = self.routing(5)
        for given, meant in ((None, 0.25), (0.5, 0.5), (0, torch.inf)):
            layer = billfish.Experts(
                [shared], shared=shared, limit=0.25, shared_limit=given, device=self.device
            )
            self.assert_rows_close(layer(rows, ids - 9, weights), plain.swiglu(shared, rows, meant))

    def test_weights_on_the_input(self):
        routed, shared = [plain.random_expert("fp8_block") for _ in range(4)], plain.random_expert("bf16")
        layer = billfish.Experts(routed, shared=shared, weights_on_input=True, device=self.device)
        rows, (ids, weights) = self.rows(7, HIDDEN), self.routing(7, top_k=1)
        inner = routed_sum(routed, rows.double() * weights, ids, torch.ones_like(weights))
        self.assert_rows_close(layer(rows, ids, weights), inner + through(shared, rows))

    def test_all_parts_together_in_formats_of_their_own(self):
        layer, expected = self.everything()
        for tokens in (1, 1030):
            rows, routing = self.rows(tokens, HIDDEN), self.routing(tokens)
            self.assert_rows_close(layer(rows, *routing), expected(rows, *routing))
        self.assertIsNone(layer.export(0).gate)

    def test_every_part_is_saved_copied_and_loaded(self):
        rows, routing = self.rows(5, HIDDEN), self.routing(5)
        for options in ({}, {"widen_weights": True, "allow_requantizing": True}):
            (layer, _), (other, _) = self.everything(**options), self.everything(**options)
            state = layer.state_dict()
            self.assertLessEqual({"shared_gate.values", "latent_in.values", "3.up.values"}, state.keys())
            self.assertNotIn("0.gate.values", state)
            other.load_state_dict(state)
            for same in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
                self.assert_same_bytes(same.state_dict(), state)
                self.assertTrue(torch.equal(same(rows, *routing), layer(rows, *routing)))

    def test_rows_of_one_expert_have_the_latent_width(self):
        layer, _ = self.everything()
        rows, ids = self.rows(3, LATENT), torch.full((3,), 2, device=self.device)
        expected = through(layer.export(2), rows, FUNCTIONS["relu2"][1])
        self.assert_rows_close(layer.run_contiguous(rows, ids), expected)

    def test_what_does_not_fit_is_refused(self):
        gated, ungated = plain.random_expert("mxfp4"), mixed_expert("mxfp4", "mxfp4", HIDDEN, gated=False)
        narrow = plain.random_weight("bf16", 32, HIDDEN), plain.random_weight("bf16", HIDDEN, 32)
        for expert, options, words in (
            (gated, {"gating": "relu2"}, "relu2 has no gate"),
            (ungated, {}, "three weights"),
            (gated, {"gating": "situ", "limit": 4}, "needs both"),
            (gated, {"slope": 2}, "slope is 2, but this gating has none"),
            (gated, {"shared_gate": plain.random_weight("bf16", 1, HIDDEN)}, "no shared expert"),
            (
                gated,
                {"shared": gated, "shared_gate": plain.random_weight("bf16", 2, HIDDEN)},
                r"needs \[1, 160\]",
            ),
            (gated, {"latent": narrow}, r"needs \[96, 32\]"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                billfish.Experts([expert], device=self.device, **options)


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
