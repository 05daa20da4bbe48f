"""Weights in an engine's parameters. tests/engines has the engines themselves."""

import billfish
import plain
import torch
from billfish.engines.packing import ExpertsPacking, Parameters


class OnCpu(plain.Case):
    device = "cpu"

    def setUp(self):
        super().setUp()
        self.stacks = [
            plain.random_weight("mxfp4", 3 * features, k, bias=True)
            for features, k in ((192, 160), (160, 96))
        ]
        self.layer = torch.nn.Module()
        for name, stack in zip(("gate_up", "down"), self.stacks, strict=True):
            for part, tensor in stack.tensors().items():
                tensor = tensor.unflatten(0, (3, -1)).to(self.device, copy=True)
                self.layer.register_parameter(
                    f"{name}_{part}", torch.nn.Parameter(tensor, requires_grad=False)
                )
        self.published = {name: each.clone() for name, each in self.layer.state_dict().items()}
        names = [
            Parameters(f"{name}_values", f"{name}_scales", f"{name}_bias") for name in ("gate_up", "down")
        ]
        self.packing = ExpertsPacking("A test", self.layer, names, (1, 32), torch.bfloat16, interleaved=True)

    def test_it_runs_and_unpacks_at_one_address(self):
        address = self.layer.gate_up_values.data_ptr()
        self.packing.pack(self.layer)
        self.assertEqual([each.numel() > 0 for each in self.layer.parameters()], [True] + [False] * 5)
        gate_up, down = self.stacks[0].rows(192, 384), self.stacks[1].rows(160, 320)
        expert = billfish.Expert(gate_up.rows(0, step=2), gate_up.rows(1, step=2), down)
        rows = torch.randn(5, 160).to(self.device, torch.bfloat16)
        ones = torch.ones(5, 1, device=self.device)
        self.assert_rows_close(
            self.packing.run(self.layer, rows, ones.int(), ones), plain.swiglu(expert, rows)
        )
        self.packing.unpack(self.layer)
        self.assert_same_bytes(self.layer.state_dict(), self.published)
        self.assertEqual(self.layer.gate_up_values.data_ptr(), address)

    def test_refused_weights_stay_as_they_were(self):
        for scales in (self.layer.down_scales, self.published["down_scales"]):
            scales.data.view(torch.uint8)[2, 7, 1] = 255
        with self.assertRaisesRegex(billfish.BadDataError, r"down_values\[2\].scales.*row 7"):
            self.packing.pack(self.layer)
        self.assert_same_bytes(self.layer.state_dict(), self.published)


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
