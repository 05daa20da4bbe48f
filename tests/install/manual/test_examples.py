"""Runs the code and the `billfish` commands of the README and the docs, on the CPU and at small sizes.

What needs a download or a serving engine is only compiled. Run it through tests/producers/python.sh.
"""

import os
import re
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

import billfish
import torch

ROOT = Path(__file__).resolve().parents[3]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
MODEL = "path/to/DeepSeek-V4-Flash"
HIDDEN, WIDTH = 4096, 32
OUT_OF_REACH = re.compile(r"from_pretrained\(|\b(import|from) (lmdeploy|sglang|vllm)\b")
SMALL = {"sample": {"--experts": "1"}, "bench": {"--experts": "1", "--tokens": "1"}}


def blocks(language):
    found = [
        (page.name, code)
        for page, text in PAGES.items()
        for code in re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)
    ]
    assert found, f"no page has {language}"
    return found


def commands():
    """Each page's, less its optional flags. Synopses, which have capitals, and those for GPUs stay out."""
    found = {}
    for text in PAGES.values():
        for line in re.findall(r"^(?:    )?(?:build/bin/)?billfish ([a-z]+ .*|doctor)$", text, re.M):
            words = shlex.split(re.sub(r"\[.*\]", "", line), comments=True)
            if any(word.isupper() or word.endswith("XX") or word == "\\" for word in words):
                continue
            if any(word.startswith(("cuda", "sm8", "sm9", "sm1")) for word in words):
                continue
            for flag, value in SMALL.get(words[0], {}).items():
                at = words.index(flag) if flag in words else len(words)
                words[at : at + 2] = flag, value
            found[tuple(words)] = None
    return list(found)


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{shlex.join(map(str, command))}\n{result.stdout}{result.stderr}"
    return result.stdout


def given_names():
    """What the pages take the reader to have."""
    gate_up = billfish.quantize(torch.randn(2, 2 * WIDTH, HIDDEN).bfloat16(), "mxfp4")
    down = billfish.quantize(torch.randn(2, HIDDEN, WIDTH).bfloat16(), "mxfp4")
    return {
        "billfish": billfish,
        "hidden_states": torch.randn(4, HIDDEN).bfloat16(),
        "topk_ids": torch.tensor([[0, 1]] * 4),
        "topk_weights": torch.rand(4, 2),
        "width": WIDTH,
        "w13": gate_up.values,
        "w13_scales": gate_up.scales,
        "w2": down.values,
        "w2_scales": down.scales,
        "rows": torch.randn(2, HIDDEN).bfloat16(),
        "row_experts": torch.tensor([1, 0], dtype=torch.int32),
        "codes": torch.randn(2, 4, HIDDEN).to(torch.float8_e4m3fn),
        "scales": torch.rand(2, 4, HIDDEN // 128),
        "counts": torch.tensor([4, 4], dtype=torch.int32),
    }


class Manual(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        os.chdir(cls.enterClassContext(tempfile.TemporaryDirectory()))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        run(os.environ["BILLFISH_PROGRAM"], "sample", MODEL, "--layers=4", "--experts=1")

    def test_cpp(self):
        examples = [code for _, code in blocks("cpp")]
        source = Path(__file__).with_name("main.cpp.in").read_text()
        source = source.replace("// FUNCTIONS", "".join(each for each in examples if "#include" in each))
        source = source.replace(
            "// STATEMENTS", "".join(f"{{{each}}}" for each in examples if "#include" not in each)
        )
        Path("main.cpp").write_text(source)
        library = Path(os.environ["BILLFISH_HOME"], "lib")
        flags = ["-std=c++17", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lbillfish"]
        run(os.environ.get("CXX", "c++"), "main.cpp", "-o", "main", *flags)
        lines = run("./main", MODEL).splitlines()
        self.assertEqual(lines[:3], ["0 outputs are zero", "The guide's are the same", "1 has the code 78"])

    def test_python_and_then_the_commands(self):
        # The commands read a file that one of these writes.
        names = given_names()
        for page, code in blocks("python"):
            with self.subTest(page=page, code=code):
                compiled = compile(code.replace('"cuda"', '"cpu"'), page, "exec")
                if not OUT_OF_REACH.search(code):
                    exec(compiled, names)
        self.assertTrue(names["output"].isfinite().all())
        self.assertLessEqual({"bench", "check", "doctor", "inspect", "run"}, {each[0] for each in commands()})
        # A benchmark takes seconds, so the later ones go only as far as choosing a backend.
        refused = [each for each in commands() if each[0] == "bench"][1:]
        for command in commands():
            with self.subTest(command=command):
                if command in refused:
                    with self.assertRaisesRegex(AssertionError, "is 'none', but this build"):
                        run(os.environ["BILLFISH_PROGRAM"], *command, "--backend", "none")
                else:
                    run(os.environ["BILLFISH_PROGRAM"], *command)


if __name__ == "__main__":
    unittest.main()
