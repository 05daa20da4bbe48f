"""A few problems in GSM8K's format."""

import json


def write(folder, problems=8):
    """Problem n of the test set adds n and 10."""
    for split, numbers in (("train", range(100, 106)), ("test", range(problems))):
        rows = [
            {
                "question": f"A boat lands {number} crates, and then 10 more. How many crates is that?",
                "answer": f"Add them.\n#### {number + 10}",
            }
            for number in numbers
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
