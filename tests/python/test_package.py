"""What holds before any layer exists."""

import ast
import ctypes
import os
import re
import runpy
import subprocess
import sys
import tempfile
import unittest.mock
from pathlib import Path

import billfish
from billfish import _native

ROOT = Path(__file__).resolve().parents[2]

PACKAGE = ROOT / "python/billfish"
# A part of the package imports only from its own layer and those before it. MODULES is every part not listed.
MODULES = ()
LAYERS = (
    ("errors", "_native", "_log", "_patching", "_deep_gemm_hook", "_lmdeploy_hook"),
    ("_binding", "_formats", "_spec", "_tensors", "_updates"),
    ("ops",),
    MODULES,
    ("deep_gemm", "flash_mla"),
    ("v4",),
    ("engines",),
    ("report",),
    ("__init__", "__main__"),
)


def layer_of(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), LAYERS.index(MODULES))


def imports():
    """For each import within the package: the file, its part of the package, and the part that it imports."""
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                start = (*own[: -node.level], *(node.module.split(".") if node.module else ()))
                yield from ((path, own[0], (*start, each.name)[0]) for each in node.names)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


class Package(unittest.TestCase):
    def test_imports_run_one_way(self):
        found = list(imports())
        self.assertGreater(len(found), 200)
        self.assertEqual([each for each in found if layer_of(each[2]) > layer_of(each[1])], [])
        self.assertEqual(
            [each for each in found if each[1] == "deep_gemm" and each[2] in ("_native", "_binding")], []
        )

    def test_a_library_of_another_version_is_refused(self):
        with unittest.mock.patch.object(_native, "_ENTRY", "billfish_python_0"):
            self.assertRaisesRegex(ImportError, "another version", _native.entry)

    def test_the_benchmarks_structs_match_the_header(self):
        checks = ["#include <billfish/billfish.h>"]
        for name, struct in runpy.run_path(str(ROOT / "bench/compare/abi.py")).items():
            if isinstance(struct, type) and issubclass(struct, ctypes.Structure) and name != "Growable":
                c_name = "billfish" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name)
                checks.append(f'_Static_assert(sizeof({c_name}) == {ctypes.sizeof(struct)}, "");')
                for field, kind in struct._fields_:
                    checks.append(
                        f'_Static_assert(offsetof({c_name}, {field}) == {getattr(struct, field).offset}, "");'
                    )
                    checks.append(
                        f'_Static_assert(sizeof((({c_name}*)0)->{field}) == {ctypes.sizeof(kind)}, "");'
                    )
        self.assertGreater(len(checks), 150)
        with tempfile.NamedTemporaryFile("w", suffix=".c") as source:
            source.write("\n".join(checks))
            source.flush()
            result = subprocess.run(
                ["cc", "-fsyntax-only", "-I", ROOT / "include", source.name], capture_output=True, text=True
            )
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_the_program_and_the_version_need_no_torch(self):
        code = "import billfish, sys; print(billfish.__version__, 'torch' in sys.modules)"
        self.assertEqual(python("-c", code).split(), [billfish.__version__, "False"])
        self.assertIn(billfish.__version__, python("-m", "billfish", "--version"))

    def test_the_plugins_wait_to_be_asked(self):
        code = "import billfish.engines.plugins as p, sys; p.for_vllm(); p.for_sglang()"
        code += "; print('torch' in sys.modules)"
        with unittest.mock.patch.dict(os.environ, BILLFISH_LAYERS=""):
            self.assertEqual(python("-c", code), "False\n")

    def test_every_public_name_exists(self):
        for name in billfish.__all__:
            self.assertEqual(getattr(billfish, name).__name__, name)

    def test_a_plan_names_one_backend_and_a_reason_for_each_other(self):
        report = billfish.plan("mxfp4", 4096, 2048, experts=8, device="cpu")
        self.assertEqual([each.activations for each in report if each.verdict == "chosen"], ["exact"])
        self.assertTrue(all(each.reason for each in report if each.verdict != "chosen"))
        self.assertGreater(len(report), 1)

    def test_a_plan_takes_torchs_form_of_an_architecture(self):
        reports = [billfish.plan("mxfp4", 4096, 2048, architecture=each) for each in ((12, 1), 121)]
        self.assertEqual(reports[0], reports[1])
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "architecture is 'sm90'"):
            billfish.plan("mxfp4", 4096, 2048, architecture="sm90")
