"""An adapter that meets another release of its engine. The sources are the real ones, with one changed."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from billfish.engines import releases

STARTS = {
    "lmdeploy": "from billfish.engines.lmdeploy import enable as start",
    "sglang": "from billfish.engines.plugins import for_sglang as start",
    "vllm": "from billfish.engines.plugins import for_vllm as start",
}
# A name that the adapter replaces, and then one that it imports.
RENAMED = {
    "lmdeploy": (
        ("pytorch/nn/moe/v4_fp4.py", "update_weights"),
        ("pytorch/backends/moe.py", "FusedMoEV4FP4BuildSpec"),
    ),
    "sglang": (("srt/model_loader/loader.py", "reload_weights"), ("srt/runtime_context.py", "get_lora")),
    "vllm": (
        ("model_executor/layers/linear.py", "resolve_quant_method"),
        ("model_executor/layers/fused_moe/oracle/base.py", "make_moe_kernel"),
    ),
}
PROGRAM = """
import sys
from billfish import _patching
{start}
try:
    start()
finally:
    print([name for name in sys.modules if name.partition(".")[0] == {engine!r}], _patching._waiting)
"""


def link_all_but(source, target, path):
    target.mkdir()
    for each in source.iterdir():
        if each.name != path[0]:
            (target / each.name).symlink_to(each)
        elif each.is_dir():
            link_all_but(each, target / each.name, path[1:])


class Releases(unittest.TestCase):
    def start(self, engine, release, renamed=None, **variables):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (info := folder / f"{engine}-{release}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {engine}\nVersion: {release}\n")
        if renamed:
            (path, name), root = renamed, Path(importlib.util.find_spec(engine).origin).parent
            link_all_but(root, folder / engine, Path(path).parts)
            (folder / engine / path).write_text((root / path).read_text().replace(name, f"{name}_2"))
        variables |= {"BILLFISH_ENABLE": "1", "PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}
        command = [sys.executable, "-c", PROGRAM.format(start=STARTS[engine], engine=engine)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    def assert_refused(self, result, engine, *words):
        self.assertNotEqual(result.returncode, 0)
        for each in (f"tested with {' and '.join(releases.ENGINES[engine].tested)}", *words):
            self.assertIn(each, result.stderr)
        self.assertEqual(result.stdout, "[] {}\n", "nothing of the engine is imported, let alone changed")

    def test_another_release_is_refused(self):
        for engine in STARTS:
            self.assert_refused(
                self.start(engine, "99.0.0"), engine, "99.0.0 is installed", "BILLFISH_UNTESTED_ENGINE=1"
            )

    def test_a_missing_name_is_refused_in_any_release(self):
        for engine, names in RENAMED.items():
            for each in names:
                result = self.start(
                    engine, releases.ENGINES[engine].tested[-1], each, BILLFISH_UNTESTED_ENGINE="1"
                )
                self.assert_refused(result, engine, "lacks", each[1])

    def test_a_patch_release_fits(self):
        result = self.start("lmdeploy", "0.18.7.post1")
        self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_another_release_can_be_tried(self):
        result = self.start("lmdeploy", "99.0.0", BILLFISH_UNTESTED_ENGINE="1")
        self.assertEqual(result.returncode, 0)
        self.assertIn("LMDeploy 99.0.0 is installed, and Billfish was tested with", result.stderr)


if __name__ == "__main__":
    unittest.main()
