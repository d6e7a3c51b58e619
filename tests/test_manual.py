"""The manual's Python examples run, its command lines parse, and its links resolve."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_cli import capture_call
from yomind import cli

ROOT = Path(__file__).parents[1]
PAGES = {page.relative_to(ROOT).as_posix(): page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

# Code that runs before the examples of a page, and an expression that must be true after them.
PREAMBLES = {
    "README.md": "from transformers import AutoModel, AutoProcessor\n"
    "import numpy\nbetas = numpy.load('subjects/sim01/betas.npy')[:40]",
    "docs/datasets.md": "DATA = 'data'",
}
POSTCONDITIONS = {
    "README.md": "len(ids) == 40",
    "docs/datasets.md": "len(stimuli['train']) == 120",
    "docs/maps.md": "found.own.image().shape == (7, 7)",
    "docs/metrics.md": "result['rouge_l'] == 100 and result['against']['rouge_l'] == 0",
    "docs/python.md": "(len(captions), len(beams), len(samples)) == (40, 40, 80)",
}
# Pages share a process, because imports take most of the time, but no variables.
RUN_PAGES = "import json, sys\nfor page, code in json.load(sys.stdin):\n    exec(compile(code, page, 'exec'), {})"


def extract_code_blocks(page, language):
    return [
        code for block_language, code in FENCE.findall(PAGES[page].read_text("utf-8")) if block_language == language
    ]


def read_prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


def test_python_examples_run(scenes, tmp_path):
    working_directory = shutil.copytree(scenes, tmp_path / "lab")
    references = json.loads(
        shutil.copy(working_directory / "captions.json", working_directory / "references.json").read_text()
    )
    (working_directory / "ours.json").write_text(json.dumps({name: texts[0] for name, texts in references.items()}))
    (working_directory / "theirs.json").write_text(json.dumps(dict.fromkeys(references, "zebra")))

    programs = []
    for page in dict.fromkeys(["docs/python.md", *PAGES]):  # the first writes `data` and `run` for the rest
        code = re.sub(r'"subj?01"', '"sim01"', "\n".join(extract_code_blocks(page, "python")))
        programs.append(
            (page, f"{PREAMBLES.get(page, '') if code else ''}\n{code}\nassert {POSTCONDITIONS.get(page, True)}")
        )
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_MODULES_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", RUN_PAGES]
    result = subprocess.run(
        command, input=json.dumps(programs), cwd=working_directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


def extract_command_lines(page):
    """Yield the arguments of each call of `yomind`, `train.py` or `eval.py` in a page."""
    for line in "\n".join(extract_code_blocks(page, "bash")).replace("\\\n", " ").splitlines():
        tokens = shlex.split(line, comments=True)
        for index, token in enumerate(tokens):
            if token in ("yomind", "train.py", "eval.py"):
                yield tokens[index + 1 :] if token == "yomind" else [token.removesuffix(".py"), *tokens[index + 1 :]]


@pytest.mark.parametrize(
    "tokens",
    [
        pytest.param(tokens, id=f"{page}: {shlex.join(tokens)}")
        for page in PAGES
        for tokens in extract_command_lines(page)
    ],
)
def test_command_line_calls_its_function(tokens):
    function_name, _ = capture_call(tokens)
    assert function_name == cli.COMMANDS[tokens[0]].function_name


def test_command_lines_are_extracted_across_line_breaks():
    assert any("--max_images" in tokens for tokens in extract_command_lines("docs/reconstruction.md"))


@pytest.mark.parametrize("page", PAGES)
def test_links_between_pages_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(PAGES[page])):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
