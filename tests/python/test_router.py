"""Router: its choice, and what it refuses."""

import billfish
import plain
import torch


class OnCpu(plain.ModuleCase):
    def test_the_router_agrees_with_torch(self):
        weight, bias, rows = self.rows(16, 64) / 8, torch.rand(16), self.rows(2, 5, 64)
        ids, weights = billfish.Router(weight, 3, score="sigmoid", scale=2.5, selection_bias=bias)(rows)
        scores = (rows.double() @ weight.double().T).sigmoid().cpu()
        self.assertTrue(torch.equal(ids.cpu().long(), (scores + bias).topk(3).indices))
        chosen = scores.gather(-1, ids.cpu().long())
        self.assert_rows_close(weights, 2.5 * chosen / chosen.sum(-1, keepdim=True), 1e-4)

    def test_a_float32_weight_is_not_rounded(self):
        weight = torch.ones(2, 32, device=self.device)
        rows = torch.eye(32, device=self.device, dtype=torch.bfloat16)[:1]
        router = billfish.Router(weight, 1)
        self.assertEqual((router.weight.dtype, router(rows)[0].item()), (torch.bfloat16, 0))
        weight[1, 0] += 2**-23
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "needs float32"):
            router.load_state_dict({"weight": weight})
        self.assertTrue((router.weight == 1).all())
        router = billfish.Router(weight * 3, 1)
        router.load_state_dict({"weight": weight})
        for each in (router, billfish.Router(weight, 1).half(), billfish.Router(weight.double(), 1)):
            self.assertTrue(torch.equal(each.weight, weight))
            self.assertEqual(each(rows)[0].item(), 1)
        address = router.weight.data_ptr()
        router.load_state_dict({"weight": weight.bfloat16()})
        self.assertEqual((router.weight.data_ptr(), router(rows)[0].item()), (address, 0))

    def hashed(self):
        return billfish.Router(self.rows(4, 32), 2, hash_table=torch.tensor([[0, 3], [2, 1], [1, 0]]))

    def test_it_takes_the_options_and_stays_exact(self):
        weight, rows = self.rows(4, 32), self.rows(5, 32)
        router = billfish.Router(weight, 2, activations="int8", batch_invariant=True, backend=None)
        self.assertTrue(torch.equal(router(rows)[1], billfish.Router(weight, 2)(rows)[1]))
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "'activation' is no option"):
            billfish.Router(weight, 2, activation="int8")

    def test_a_scale_of_zero_gives_no_weight(self):
        weight, rows = self.rows(4, 32), self.rows(5, 32)
        for scale in (0, 1e-60):
            ids, weights = billfish.Router(weight, 2, scale=scale)(rows)
            self.assertTrue(torch.equal(ids, billfish.Router(weight, 2)(rows)[0]))
            self.assertFalse(weights.any())

    def test_token_ids_are_integers_laid_out_as_the_input(self):
        router, rows = self.hashed(), self.rows(2, 3, 32)
        tokens = torch.tensor([[0, 1, 2], [2, 2, 0]], device=self.device)
        for given in (tokens, tokens.flatten().int(), tokens.T.contiguous().T):
            self.assertTrue(torch.equal(router(rows, given)[0], router.hash_table[tokens]))
        for given in (tokens.T, tokens + 0.5, None):
            with self.assertRaisesRegex(billfish.InvalidArgumentError, "token_ids"):
                router(rows, given)

    def test_loading_refuses_what_the_constructor_does(self):
        router = self.hashed()
        before = {key: each.clone() for key, each in router.state_dict().items()}
        table = before["hash_table"].long()
        for name, tensor, words in (
            ("weight", torch.randn(4, 32, dtype=torch.float64), "would round"),
            ("hash_table", table + 1, "token 0 expert 4"),
            ("hash_table", table - 1, "token 0 expert -1"),
            ("hash_table", table + 2**32, "expert 4294967296"),
            ("hash_table", table + 0.5, "must hold integers"),
            ("hash_table", table[:, :1], r"\[vocabulary, 2\]"),
        ):
            state = {"weight": self.rows(4, 32), "hash_table": table.flip(0), name: tensor}
            with self.subTest(words):
                with self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                    billfish.Router(top_k=2, **state)
                with self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                    router.load_state_dict(state)
                self.assert_same_bytes(router.state_dict(), before)

    def test_assigned_tensors_get_the_routers_types(self):
        router, other = self.hashed(), self.hashed()
        router.load_state_dict(
            {"weight": other.weight.float(), "hash_table": other.hash_table.long()}, assign=True
        )
        self.assert_same_bytes(router.state_dict(), other.state_dict())


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
