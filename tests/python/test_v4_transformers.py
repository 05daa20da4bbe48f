"""DeepSeek-V4 in transformers, on Billfish's operations."""

import copy
import functools
import gc
import io
import tempfile
import threading
import weakref
from pathlib import Path
from unittest import mock

import accelerate
import billfish
import peft
import plain
import torch
import transformers
import v4_models
from billfish.engines.transformers.deepseek_v4 import Cache, batch
from billfish.engines.transformers.deepseek_v4 import cache as caches
from billfish.v4 import selection
from safetensors.torch import load_file
from v4_models import Choices, tokens
from v4_oracle import Oracle, Rounding, row_errors, shortfall

from bench.models import random_model

CACHE = (
    "cache"
    if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__
    else "past_key_values"
)
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 1, "return_dict_in_generate": True}


@functools.cache
def shared_model(device):
    """Tests must not change it."""
    return billfish.from_pretrained(v4_models.published(), device=device)


@functools.cache
def errors_in_bfloat16(folder, count, device="cpu"):
    """Those of transformers' own modules, which bound Billfish's."""
    model, ids = v4_models.dequantised(folder, torch.bfloat16).to(device), tokens(count).to(device)
    with v4_models.own_choices(model) as choices:
        logits = model(ids[None], use_cache=False).logits[0]
    return row_errors(logits, Oracle(folder, device=device).run(ids, **choices).logits)


class Case(plain.Case):
    device = "cpu"

    def setUp(self):
        super().setUp()
        self.folder, self.model = v4_models.published(), shared_model(self.device)
        self.enterContext(torch.no_grad())
        self.enterContext(mock.patch.object(caches.Storage, "__init__", _spoiling(caches.Storage.__init__)))

    def load(self, **keywords):
        self.model = billfish.from_pretrained(self.folder, **{"device": self.device} | keywords)
        return self.model

    def call(self, ids, cache=None, **keywords):
        """The logits of one sequence, or of a batch."""
        inputs = ids.to(self.device).view(-1, ids.shape[-1])
        return self.model(inputs, **{CACHE: cache}, **keywords).logits.view(*ids.shape, -1)

    def in_pieces(self, ids, ends, cache):
        return torch.cat([self.call(piece, cache) for piece in ids.tensor_split(ends, -1)], -2)

    def generate(self, ids, count, **keywords):
        return self.model.generate(
            ids.to(self.device), max_new_tokens=count, output_logits=True, **GREEDY | keywords
        )

    def bound(self):
        return errors_in_bfloat16(v4_models.published(), 300)

    def assert_right(self, logits, ids, choices):
        """The logits of the last tokens, and all the keys and choices. Returns the oracle's trace."""
        trace = Oracle(self.folder, Rounding(indexer="fp8"), self.device).run(ids, **choices)
        errors, bound = row_errors(logits, trace.logits[-len(logits) :]), self.bound()
        self.assertLess(errors.max().item(), bound.max().item())
        if len(errors) > 100:
            self.assertLess(errors.mean().item(), bound.mean().item())
        for layer, keys in trace.keys.items():
            # e4m3 moves a value by at most 1/16, and a row by about 2.7%.
            self.assertLess(row_errors(choices["keys"][layer], keys).max().item(), 1 / 24, layer)
        # A choice at random falls short by 2 or more. The indexer's FP8 values are the oracle's own.
        for kind, scores, most in (
            ("entries", trace.entry_scores, 0.3),
            ("experts", trace.expert_scores, 0.1),
        ):
            for layer, each in scores.items():
                with self.subTest(kind, layer=layer):
                    self.assertLess(shortfall(each, choices[kind][layer]).max().item(), most)
        return trace

    def assert_mostly_close(self, actual, expected, tolerance=0.05):
        """For two runs that are free to choose differently."""
        self.assertLess(row_errors(actual, expected.double()).median().item(), tolerance)


def _spoiling(allocate):
    """Fills a new cache with NaN."""

    def spoiled(storage, *arguments):
        allocate(storage, *arguments)
        for tensor in (each for layer in storage.layers for each in layer if each is not None):
            tensor.view(torch.uint8).fill_(255)

    return spoiled


class OnCpu(Case):
    def test_a_prompt_without_a_cache(self):
        ids = tokens(300)
        with Choices(self.model) as choices:
            output = self.model(ids[None].to(self.device), use_cache=False, output_hidden_states=True)
        self.assertIsNone(output.get(CACHE))
        trace = self.assert_right(output.logits[0], ids, choices.of(0))
        self.assertEqual(
            [each.shape for each in output.hidden_states], [(1, 300, 4, 256)] * 3 + [(1, 300, 256)]
        )
        for layer in (0, 1):
            errors = row_errors(output.hidden_states[layer + 1][0], trace.streams[layer])
            self.assertLess(errors.max(), self.bound().max())

    def test_pieces_and_steps_in_a_cache_that_grows_and_held_another_prompt(self):
        ids, cache = tokens(300), Cache(reserve=1, graph=False)
        self.call(tokens(131, seed=1), cache)
        cache.reset()
        ends = [1, 3, 4, 5, 6, 66, 67, 68, 69, 126, 127, 128, 129, 254, 255, 256, 257, 259, 298, 299]
        with Choices(self.model) as choices:
            logits = self.in_pieces(ids, ends, cache)
        self.assert_right(logits, ids, choices.of(0))
        self.assertEqual((len(cache), cache.get_seq_length(), cache.storage.capacity), (3, 300, 512))

    def test_padded_batches_in_chunks(self):
        ids, mask = tokens(3 * 140).view(3, 140), torch.ones(3, 140, dtype=torch.long)
        mask[0, :37] = mask[1, 70:133] = mask[2, :134] = mask[2, 137] = mask[:, 135] = 0
        cache, logits = Cache(graph=False), []
        with Choices(self.model) as choices, mock.patch.object(batch, "CHUNK", 50):
            for start, end in (
                (0, 133),
                (133, 135),
                (135, 136),
                (136, 137),
                (137, 138),
                (138, 139),
                (139, 140),
            ):
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:end].to(self.device)
                given = {"attention_mask": mask[:, :end].to(self.device), "position_ids": positions}
                logits.append(self.call(ids[:, start:end], cache, **given).cpu())
        logits = torch.cat(logits, 1)
        self.assertTrue(logits.isfinite().all())
        for row, real in enumerate(mask.bool()):
            self.assert_right(logits[row, real], ids[row, real], choices.of(row))

    def test_generate_with_padding_on_either_side_and_then_again(self):
        ids, mask = tokens(3 * 70).view(3, 70), torch.ones(3, 70, dtype=torch.long, device=self.device)
        mask[0, :5] = mask[1, -9:] = 0
        with Choices(self.model) as choices:
            first = self.generate(ids, 3, attention_mask=mask, disable_compile=True)
            ids = torch.cat([first.sequences.cpu(), tokens(6, seed=1).view(3, 2)], 1)
            mask = torch.cat([mask, torch.ones_like(mask[:, :5])], 1)
            second = self.generate(ids, 2, attention_mask=mask, **{CACHE: first[CACHE]})
        for row, real in enumerate(mask.bool().cpu()):
            fed = torch.cat([ids[row, real], second.sequences[row, -2:-1].cpu()])
            trace = self.assert_right(torch.stack(second.logits, 1)[row], fed, choices.of(row))
            errors = row_errors(torch.stack(first.logits, 1)[row], trace.logits[-7:-4])
            self.assertLess(errors.max(), self.bound().max())

    def test_a_sequence_takes_its_state_to_another_slot_and_to_a_copy(self):
        ids, cache = tokens(2 * 272).view(2, 272), Cache(reserve=1, graph=False)
        self.call(ids[:, :262], cache)
        copied, swapped, repeated = (copy.deepcopy(cache) for _ in range(3))
        rest = functools.partial(self.in_pieces, ends=[1, 2, 3])
        expected = rest(ids[:, 262:], cache=cache)
        self.assertTrue(torch.equal(rest(ids[:, 262:], cache=copied), expected))
        swapped.reorder_cache(torch.tensor([1, 0], device=self.device))
        self.assertTrue(torch.equal(rest(ids[:, 262:].flip(0), cache=swapped), expected.flip(0)))
        repeated.batch_repeat_interleave(2)
        repeated.batch_select_indices(torch.tensor([False, True, False, True]))
        self.assertTrue(torch.equal(rest(ids[:, 262:], cache=repeated), expected))

    def test_beam_search_scores_its_sequences_as_a_plain_call_does(self):
        output = self.generate(tokens(10)[None], 6, num_beams=3, num_return_sequences=3)
        self.assertIsInstance(output[CACHE], Cache)
        self.assertGreater(len(output.beam_indices[:, 1:].unique()), 1)
        seen = torch.stack(output.logits)[torch.arange(6), output.beam_indices.long()]
        expected = self.in_pieces(output.sequences[:, :-1], list(range(10, 15)), Cache(15))[:, 9:]
        self.assertTrue(torch.equal(seen, expected.float()))

    def test_embeddings_in_place_of_ids(self):
        ids = tokens(9)[None].to(self.device)
        embeddings = self.model.get_input_embeddings()(ids)
        self.assertTrue(torch.equal(self.call(ids, inputs_embeds=embeddings), self.call(ids)))
        self.assertFalse(torch.equal(self.call(ids, inputs_embeds=-embeddings), self.call(ids)))
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "give input_ids"):
            self.model(inputs_embeds=embeddings)
        self.folder = v4_models.published(num_hash_layers=0, num_hidden_layers=1)
        embeddings = self.load().get_input_embeddings()(ids)
        from_embeddings = self.model.generate(inputs_embeds=embeddings, max_new_tokens=3, **GREEDY)
        self.assertTrue(torch.equal(from_embeddings.sequences, self.generate(ids, 3).sequences[:, 9:]))

    def test_drafts_go_to_a_cache_that_can_be_cropped(self):
        if getattr(self.model, "_is_stateful", False):
            self.skipTest("this release of transformers refuses drafts for V4")
        ids = tokens(6).repeat(2)[None]
        self.assertIsInstance(
            self.generate(ids, 1, prompt_lookup_num_tokens=3)[CACHE], transformers.DynamicCache
        )
        cache = self.generate(ids, 1)[CACHE]
        with self.assertRaisesRegex(billfish.UnsupportedError, "cannot be cropped"):
            cache.crop(-1)
        with self.assertRaisesRegex(billfish.UnsupportedError, "cannot be cropped"):
            self.generate(ids.repeat(1, 2), 4, prompt_lookup_num_tokens=3, **{CACHE: cache})

    def test_what_only_transformers_can_do(self):
        ids = tokens(12)[None].to(self.device)
        theirs = self.call(ids, transformers.DynamicCache(config=self.model.config))
        self.assert_mostly_close(self.call(ids)[0], theirs[0], 0.1)
        for asked in ({"output_attentions": True}, {"output_router_logits": True}):
            output = self.model(ids, **asked)
            self.assertTrue(torch.equal(output.logits, theirs))
            self.assertTrue(output.attentions or output.router_logits)
            with self.assertRaisesRegex(billfish.UnsupportedError, f"{next(iter(asked))} is set"):
                self.call(ids, Cache(), **asked)
        shifted = self.model(ids, position_ids=torch.arange(5, 17, device=self.device)[None])
        self.assertIsInstance(shifted[CACHE], transformers.DynamicCache)
        self.assertEqual(len(self.generate(ids, 2, output_attentions=True).attentions), 2)

    def test_a_hook_is_never_passed_over(self):
        ids, layer = tokens(5)[None].to(self.device), self.model.model.layers[1]
        usual = self.generate(ids, 4)
        for module, kind in (
            (layer, transformers.DynamicCache),
            (layer.mlp, transformers.DynamicCache),
            (layer.mlp.experts, Cache),
            (layer.self_attn.compressor.gate_proj, Cache),
            (layer.self_attn.o_a_proj, Cache),
        ):
            hook = mock.Mock(side_effect=lambda _module, _inputs, output: -output)
            with module.register_forward_hook(hook):
                output = self.generate(ids, 4)
            self.assertEqual((hook.call_count, type(output[CACHE])), (4, kind))
            self.assertFalse(torch.equal(output.logits[0], usual.logits[0]))
        self.assertTrue(torch.equal(self.generate(ids, 4).logits[-1], usual.logits[-1]))

    def test_a_model_that_has_lost_a_layer(self):
        model = self.load()
        del model.model.layers[2]
        model.config.num_hidden_layers, model.config.layer_types = 2, model.config.layer_types[:2]
        self.assertIsInstance(self.generate(tokens(5)[None], 2)[CACHE], transformers.DynamicCache)

    def test_a_compiler_gets_transformers_modules(self):
        self.folder = v4_models.published(num_hash_layers=0, num_hidden_layers=1)
        ids, model = tokens(5)[None].to(self.device), self.load()
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        theirs = self.call(ids, transformers.DynamicCache(config=model.config))
        self.assert_rows_close(compiled(ids, use_cache=False).logits, theirs)

    def test_a_kernel_from_the_hub_is_no_obstacle(self):
        base = self.load().model
        before, activation = base.billfish.survey(base), base.layers[0].mlp.shared_experts.act_fn
        activation.forward = torch.nn.functional.silu
        self.assertEqual(base.billfish.survey(base)[1:], before[1:])

    def test_unquantised_files(self):
        ids, unquantised = tokens(12), v4_models.dequantised(self.folder, torch.bfloat16)
        self.folder = self.enterContext(tempfile.TemporaryDirectory())
        unquantised.save_pretrained(self.folder)
        for quantize in (None, "fp8_block"):
            theirs = transformers.DynamicCache(config=self.load(quantize=quantize).config)
            self.assert_mostly_close(self.in_pieces(ids, [9, 10, 11], Cache()), self.call(ids, theirs), 0.1)

    def test_an_adapter_applies(self):
        ids, model = tokens(12), self.load()
        before, names = self.call(ids), ["kv_proj", "q_b_proj", "up_proj"]
        adapter = peft.LoraConfig(
            target_modules=names,
            target_parameters=["experts.down_proj"],
            init_lora_weights=False,
            lora_alpha=16,
        )
        peft.inject_adapter_in_model(adapter, model)
        theirs = self.call(ids, transformers.DynamicCache(config=model.config))
        self.assert_mostly_close(self.call(ids, Cache()), theirs, 0.1)
        self.assertGreater(row_errors(before, theirs.double()).median(), 0.3)
        with torch.enable_grad():
            self.call(ids).sum().backward()
        for name, parameter in model.model.layers[0].named_parameters():
            self.assertEqual(parameter.grad is not None and bool(parameter.grad.any()), "lora_" in name, name)

    def test_gradients_are_right_or_refused(self):
        ids, model = tokens(5)[None].to(self.device), self.load()
        with torch.enable_grad():
            output = model(ids, labels=ids)
            self.assertIsInstance(output[CACHE], Cache)
            with self.assertRaisesRegex(billfish.UnsupportedError, "no gradient"):
                output.loss.backward()
            model.train()(ids, labels=ids).loss.backward()
            self.assertGreater(model.eval().model.embed_tokens.weight.grad.abs().max(), 0)
            for trained, kind in ((model.lm_head, Cache), (model.model.norm, transformers.DynamicCache)):
                model.requires_grad_(False).zero_grad()
                trained.requires_grad_(True)
                output = model(ids, labels=ids)
                output.loss.backward()
                self.assertIsInstance(output[CACHE], kind)
                self.assertGreater(trained.weight.grad.abs().max(), 0)

    def test_calls_that_do_not_fit_the_cache(self):
        ids, cache = tokens(8).view(2, 4), Cache()
        self.call(ids, cache)
        mask = torch.ones(2, 8, device=self.device)
        for words, inputs, keywords in (
            ("1 sequences, but the cache has 2", ids[:1], {}),
            (r"must be \[2, 8\]", ids, {"attention_mask": mask[:, :4]}),
            ("cannot drop", ids, {"attention_mask": mask.triu()}),
            ("position_ids", ids, {"position_ids": torch.arange(4)[None]}),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.BillfishError, words):
                self.call(inputs, cache, **keywords)
        self.assertEqual(cache.get_seq_length(), 4)
        with (
            mock.patch.object(billfish.ops, "route", side_effect=MemoryError),
            self.assertRaises(MemoryError),
        ):
            self.call(ids, cache)
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "a call failed"):
            self.call(ids, cache)

    def test_copies_saves_and_new_weights(self):
        ids, model = tokens(9), self.load()
        expected, file, state = self.call(ids), io.BytesIO(), copy.deepcopy(model.state_dict())
        with tempfile.TemporaryDirectory() as saved:
            model.save_pretrained(saved)
            files = (Path(each).glob("*.safetensors") for each in (saved, self.folder))
            self.assert_same_bytes(*({k: v for f in each for k, v in load_file(f).items()} for each in files))
        model.model.layers[1].self_attn.compressor.gate_proj.weight.neg_()
        self.assertFalse(torch.equal(self.call(ids), expected))
        model.load_state_dict(state, assign=True)
        torch.save(model, file)
        file.seek(0)
        for self.model in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
            self.assertTrue(torch.equal(self.call(ids, Cache()), expected))

    def test_a_deleted_model_is_freed_at_once(self):
        experts = weakref.ref(self.load().model.layers[0].mlp.experts)
        kept = self.generate(tokens(3)[None], 4)
        gc.collect()
        gc.disable()
        self.addCleanup(gc.enable)
        del self.model
        self.assertIsNone(experts())
        self.assertEqual(kept[CACHE].get_seq_length(), 6)

    def test_a_device_map_that_offloads_layers(self):
        ids, home = tokens(9)[None], "cpu" if self.device == "cpu" else 0
        places = dict.fromkeys(("embed_tokens", "rotary_emb", "layers.0", "layers.2", "norm"), home)
        away = "disk" if self.device == "cpu" else "cpu"
        places = {
            f"model.{name}": each for name, each in (places | {"layers.1": away, "hc_head": away}).items()
        }
        expected = self.generate(ids, 4)
        loading = {
            "device_map": places | {"lm_head": home},
            "offload_folder": self.enterContext(tempfile.TemporaryDirectory()),
        }
        self.load(device=None, weights_in_place=True, loading=loading)
        self.assertTrue(self.model.model.layers[1].attn_hc.fn.is_meta)
        self.assert_mostly_close(
            self.in_pieces(expected.sequences[0, :-1], [9, 10, 11], Cache())[8:], torch.cat(expected.logits)
        )

    def test_a_cache_from_inference_mode_goes_on_outside_it(self):
        ids, cache = tokens(12), Cache()
        with torch.inference_mode():
            self.in_pieces(ids[:10], [7, 8, 9], cache)
        expected = self.in_pieces(ids, [7, 8, 9, 10, 11], Cache())
        self.assertTrue(torch.equal(self.in_pieces(ids[10:], [1], cache), expected[10:]))


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def replays(self):
        replay = torch.cuda.CUDAGraph.replay
        return mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay)

    def test_replays_equal_direct_steps_while_the_cache_grows_and_other_batches_run(self):
        ids, ends = tokens(2 * 270).view(2, 270), range(60, 270)
        expected, cache, logits = self.in_pieces(ids, list(ends), Cache(1, graph=False)), Cache(1), []
        with self.replays() as replays:
            for number, piece in enumerate(ids.tensor_split(list(ends), 1)):
                logits.append(self.call(piece, cache))
                if number % 50 == 5:
                    self.generate(tokens(3 * 40).view(3, 40), 3)
                    torch.cuda.empty_cache()
        self.assertTrue(torch.equal(torch.cat(logits, 1), expected))
        self.assertEqual(replays.call_count, 210 - 2 + 5)

    def test_graphs_leave_room_for_experts_on_the_cpu(self):
        self.load(experts_device="cpu")
        with self.replays() as replays:
            output = self.generate(tokens(2 * 70).view(2, 70), 6)
        self.assertEqual(replays.call_count, 4 * 4)
        direct = self.generate(tokens(2 * 70).view(2, 70), 6, disable_compile=True)
        self.assertTrue(torch.equal(torch.stack(output.logits), torch.stack(direct.logits)))

    def test_each_gpu_of_a_device_map_has_a_graph(self):
        ids = tokens(2 * 70).view(2, 70)
        expected = self.generate(ids, 6, disable_compile=True)
        accelerate.dispatch_model(self.load(), {"": 0}, force_hooks=True)
        # A second name for the same GPU takes the place of another.
        found = self.model.model.billfish.survey(self.model.model)
        places = [
            each._replace(device=torch.device("cuda", (0, None, None, 0)[i]))
            for i, each in enumerate(found.places)
        ]
        self.model.model.billfish.survey = mock.Mock(return_value=found._replace(places=tuple(places)))
        with self.replays() as replays:
            output = self.generate(ids, 6)
        self.assertEqual(replays.call_count, 4 * 3)
        self.assertTrue(torch.equal(torch.stack(output.logits), torch.stack(expected.logits)))

    def test_a_graph_follows_changes_to_the_model(self):
        def logits(graph):
            attention, cache = self.load().model.layers[1].self_attn, Cache(graph=graph)
            parts = [self.in_pieces(tokens(12), [9, 10, 11], cache)]
            attention.compressor.kv_proj.weight.neg_()
            parts.append(self.in_pieces(tokens(4), [1, 2, 3], cache))
            attention.sinks.data = attention.sinks + 3
            parts.append(self.in_pieces(tokens(3), [1, 2], cache))
            self.model.cpu().cuda()
            return torch.cat([*parts, self.in_pieces(tokens(3), [1, 2], cache)])

        self.assertTrue(torch.equal(logits(True), logits(False)))

    def test_the_users_own_graph(self):
        ids, mask = tokens(2 * 5004).view(2, 5004).cuda(), torch.ones(2, 5000, device="cuda")
        cache, step, graph = Cache(5120, graph=False), ids[:, :1].clone(), torch.cuda.CUDAGraph()
        self.in_pieces(ids[:, :9], [8], cache)
        with torch.cuda.graph(graph):
            logits = self.call(step, cache)
        cache.reset()
        mask[0, 300:] = 0
        self.call(ids[:, :5000], cache, attention_mask=mask)
        self.call(ids[:1, :700])
        direct = copy.deepcopy(cache)
        for column in range(5000, 5004):
            step.copy_(ids[:, column, None])
            graph.replay()
            self.assertTrue(torch.equal(logits, self.call(step, direct)))
        self.assertEqual((cache.get_seq_length(), cache.lengths()), (5004, [304, 5004]))
        with self.assertRaisesRegex(billfish.UnsupportedError, "larger reserve"):
            self.call(ids[:, :200], cache)
        for _ in range(5121 - 5004):
            graph.replay()
        self.assertEqual(logits.isnan().any(2).tolist(), [[False], [True]])

    def test_graphs_do_not_pile_up(self):
        reserved = []
        for _ in range(12):
            self.generate(tokens(5)[None], 4)
            reserved.append(torch.cuda.memory_reserved())
        self.assertEqual(reserved[-1], reserved[3])

    def test_threads_generate_at_once(self):
        ids, results = tokens(5)[None], []
        expected = self.generate(ids, 8).sequences

        def work():
            for _ in range(5):
                self.generate(ids, 8, do_sample=True)
                results.append(self.generate(ids, 8).sequences.tolist())

        threads = [threading.Thread(target=work) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        self.assertEqual(results, [expected.tolist()] * 15)

    def test_a_long_prompt_takes_bounded_memory(self):
        ids, cache = tokens(4096)[None].cuda(), Cache(372_000 + 4096)
        self.model(tokens(372_000)[None].cuda(), **{CACHE: cache}, logits_to_keep=1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        self.assertTrue(self.call(ids, cache).isfinite().all())
        # All the chunk's logits for the indexer would take 1.4 GiB.
        self.assertLess(torch.cuda.max_memory_reserved() - before, 3 * selection.LOGITS_BYTES)


@plain.needs_gpu
class AtPublishedWidths(Case):
    """With few or narrow experts. Flash's top-k selects from the 2052nd token, and Pro's from the 4100th."""

    device = "cuda"

    def bound(self):
        return errors_in_bfloat16(self.folder, 600, "cuda")

    def check(self, count, **changes):
        small = {
            "vocab_size": 512,
            "n_routed_experts": 8,
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128],
        }
        scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.folder, ids = random_model.write_v4(scratch, device="cuda", **small | changes), tokens(count)
        with Choices(self.load()) as choices:
            logits = self.in_pieces(ids, [1001, *range(count - 30, count)], Cache(graph=False))
        self.assert_right(logits, ids, choices.of(0))
        self.assertTrue(torch.equal(self.in_pieces(ids, [1001, *range(count - 30, count)], Cache()), logits))

    def test_flash(self):
        self.check(2200, n_routed_experts=256, moe_intermediate_size=128)

    def test_pro(self):
        self.check(
            4230, hidden_size=7168, num_attention_heads=128, q_lora_rank=1536, o_groups=16, index_topk=1024
        )
