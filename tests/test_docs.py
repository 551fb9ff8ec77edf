"""The manual's links, and the examples that are not recipes. test_recipe_docs.py loads those that are."""

import dataclasses
import re
from pathlib import Path

import pytest

from l2t.methods import Method, Tokens
from l2t.plugins import load_plugin
from l2t.skills.bank import read_bank

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return BLOCK.sub("", page.read_text())


def example(page, start):
    (block,) = (block for block in BLOCK.findall((ROOT / "docs" / page).read_text()) if block.startswith(start))
    return block


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_page_on_methods_names_all_that_a_method_reads_and_overrides():
    named = set(re.findall(r"^\| `(\w+)", prose(ROOT / "docs/methods.md"), re.MULTILINE))
    hooks = {name for name in vars(Method) if not name.startswith("_")} - {"loss", "is_taught"}
    assert hooks | {field.name for field in dataclasses.fields(Tokens)} <= named


def test_the_documented_and_the_shipped_bank_load(tmp_path):
    (tmp_path / "bank.yaml").write_text(example("skills.md", "format:"))
    assert [skill.id for skill in read_bank(tmp_path / "bank.yaml")] == ["check-options"]
    assert len(read_bank(ROOT / "recipes/shop_bank.yml")) == 3


def test_the_documented_adapter_calls_a_reward_as_verl_does(tmp_path):
    (tmp_path / "my_reward.py").write_text("compute_score = dict\n" + example("verl.md", "def score"))
    row = {"data_source": "sums", "reward_model": {"ground_truth": "42"}}
    called = load_plugin(f"{tmp_path}/my_reward.py:score", "reward.function")("#### 42", row)
    assert called == {"data_source": "sums", "solution_str": "#### 42", "ground_truth": "42", "extra_info": None}
