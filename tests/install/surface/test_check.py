"""The check fails on each kind of break, and passes each kind of addition."""

import shutil
import tempfile
import unittest
from pathlib import Path

import check
import of_c
import of_command_line
import of_python


class Headers(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.recorded = of_c.declared(of_c.INCLUDE)

    def breaks(self, old, new):
        with tempfile.TemporaryDirectory() as folder:
            include = shutil.copytree(of_c.INCLUDE, Path(folder, "include"))
            header = include / "billfish/billfish.h"
            self.assertIn(old, header.read_text())
            header.write_text(header.read_text().replace(old, new, 1))
            return "\n".join(check.breaks(of_c, self.recorded, of_c.declared(include)))

    def test_breaks_are_named(self):
        for old, new, cause in (
            ("int64_t hidden;", "int64_t first; int64_t hidden;", "billfish_experts_shape.hidden was 'at 8,"),
            ("float limit; ", "int32_t limit; ", "billfish_experts_shape.limit was"),
            ("} billfish_device;", "int32_t more; } billfish_device;", "billfish_device was '8 bytes'"),
            ("int32_t expert_ranks;", "", "billfish_share.expert_ranks is gone"),
            ("BILLFISH_SIGMOID = 1", "BILLFISH_SIGMOID = 3", "BILLFISH_SIGMOID was"),
            ("SHARED_EXPERT (-1)", "SHARED_EXPERT (-2)", "BILLFISH_SHARED_EXPERT was '-1'"),
            ("checkpoint, int32_t index", "checkpoint, int64_t index", "billfish_moe_load() was"),
            ("int64_t done", "int32_t done", "billfish_options.progress was"),
            ("billfish_version(", "billfish_release(", "billfish_version() is gone"),
        ):
            self.assertIn(cause, self.breaks(old, new))

    def test_a_field_may_not_take_padding(self):
        self.assertFalse(of_c.may_add("s.new", "at 12, 4 bytes, int32_t", {"s": "16 bytes"}))

    def test_additions_pass(self):
        for old, new in (
            ("} billfish_options;", "int64_t more; } billfish_options;"),
            ("int32_t reserved; ", "int32_t more; "),
            ("BILLFISH_SIGMOID = 1,", "BILLFISH_SIGMOID = 1, BILLFISH_MORE = 9,"),
            ("/* ---- Routing", "BILLFISH_API void billfish_more(void); /*"),
            ("const char* path", "const char* folder"),
        ):
            self.assertEqual(self.breaks(old, new), "")


class Others(unittest.TestCase):
    def test_flags(self):
        def breaks(old, new):
            facts = [{"c": ""} | of_command_line.arguments("c", text) for text in (old, new)]
            return check.breaks(of_command_line, *facts)

        for new in "  --kind a|c", "  --sort a|b", "  --kind a|b REQUIRED", "  --kind a|b\n  --n N REQUIRED":
            self.assertTrue(breaks("  --kind a|b", new), new)
        self.assertTrue(breaks("  --json", "  --json FILE"))
        self.assertEqual(breaks("  --kind a|b REQUIRED", "  --kind a|b|c\n  --n N"), [])

    def test_signatures(self):
        def breaks(new):
            return check.breaks(of_python, {"f": "(a, b=1, *, c=2)"}, {"f": new})

        for new in "(b=1, *, c=2)", "(x, b=1, *, c=2)", "(a, b=3, *, c=2)", "(a, *, b=1, c=2)", "(a, b=1)":
            self.assertTrue(breaks(new), new)
        self.assertTrue(breaks("(a, b=1, *, c=2, d)"))
        for new in "(a=0, b=1, *, c=2)", "(a, b=1, d=3, *, c=2)", "(a, b=1, c=2, **more)":
            self.assertEqual(breaks(new), [])


if __name__ == "__main__":
    unittest.main()
