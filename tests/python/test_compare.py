"""bench.compare's weights and oracle against the library, on the CPU."""

import os
import sys
import unittest
import unittest.mock
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from bench.compare.job import FORMATS, Job, Shape
from bench.compare.subjects.billfish import Subject
from bench.compare.weights import random_weights
from bench.compare.workload import Workload


class Formats(unittest.TestCase):
    @unittest.mock.patch("torch.cuda.synchronize")
    @unittest.mock.patch("torch.cuda.current_stream", return_value=unittest.mock.Mock(cuda_stream=0))
    def test_billfish_matches_the_oracle(self, *_):
        library = Path(os.environ["BILLFISH_HOME"], "lib", "libbillfish.so")
        for format in FORMATS:
            shape = Shape(hidden=256, width=256, experts=3, top_k=2, format=format)
            job = Job(shape, [5], ["uniform"], library, tune=False, device="cpu")
            weights = random_weights(shape, "cpu")
            workload = Workload(job, weights, "uniform", 5)
            (run,) = Subject(job, weights, "cpu-portable", fp8=False).variants(5).values()
            error = workload.error(run(*workload.calls[-1]), "exact")
            self.assertLess(error, workload.oracle.tolerance("exact"), format)
