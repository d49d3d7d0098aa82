import base64
import hashlib
import json
from html.parser import HTMLParser

import pytest

import dryrank
from dryrank.report import timeline
from dryrank.report.page import render_page
from dryrank.report.reading import from_dict
from dryrank.report.saved_runs import attempts_of
from tests.report import samples


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(render_page(from_dict(data)).decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.tags and data.strip():
            self.texts.append((self.tags[-1], data))

    def text_in(self, name, **attrs):
        return [text for tag, text in self.texts if tag == (name, attrs)]

    @property
    def timelines(self):
        return json.loads(self.text_in("script", type="application/json")[0])["attempts"]

    @property
    def words(self):
        return "".join(text for (tag, _), text in self.texts if tag not in ("script", "style"))


@pytest.mark.parametrize("name", [*samples.NAMES, "stored"])
def test_the_diagnosis_is_there_without_scripts(name):
    data = samples.data(name)
    words = "".join(Page(data).words.split())
    for finding in data["findings"]:
        assert "".join(finding["text"].partition("\n\n")[2].split()) in words
    assert words.index(data["outcome"]) < words.index("Timeline")


def test_an_exploration_that_expects_a_hang_keeps_its_verdict():
    steps = {"world": 2, "steps": ["barrier"], "expect": {"outcome": "hang"}}
    found = dryrank.explore(steps, faults=["stall: {rank: 1, before: barrier}"], runs=2, workers=1)
    data = found.to_dict()
    assert (found.passed, found.outcome) == (True, found.findings[0].kind)
    assert "nothing went wrong" in data["summary"]
    assert data["summary"] in Page(data).words


def test_the_page_refers_to_nothing_and_allows_only_its_own_code():
    page = Page(samples.data("stall"))
    links = [attrs[key] for _, attrs in page.tags for key in attrs.keys() & {"src", "href"}]
    assert links == ["data:,"]
    (policy,) = (attrs["content"] for _, attrs in page.tags if "http-equiv" in attrs)
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    for code in (*page.text_in("style"), *page.text_in("script")):
        assert "://" not in code
        assert base64.b64encode(hashlib.sha256(code.encode()).digest()).decode() in policy


def with_markup(value):
    if isinstance(value, dict):
        return {key: with_markup(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_markup, value))
    return value + samples.HOSTILE if isinstance(value, str) else value


def test_no_text_of_a_result_becomes_markup():
    page = Page(data := with_markup(samples.data("stall")))
    assert [tag for tag, _ in page.tags if tag in ("script", "img")] == ["script", "script"]
    assert "</script><img src=x onerror=alert(1)><!-- \\x1b[2J \\u202e \\udc80 &amp;" in page.words
    assert not {"\x1b", "\u202e"} & set(
        render_page(from_dict(data)).decode() + json.dumps(page.timelines, ensure_ascii=False)
    )


def test_like_ranks_share_a_lane_and_the_culprit_has_its_own():
    (shown,) = Page(samples.data("crowd")).timelines
    assert [fold["ranks"] for fold in shown["folds"]] == [[[0, 12, 1], [14, 23, 1]], [[13, 13, 1]]]
    assert len(shown["ranks"]) == 24


def test_past_its_limit_a_page_keeps_the_latest_calls_of_each_lane():
    shown = timeline.timeline_of(attempts_of(samples.file("crowd"))[0], max_calls=4)
    numbers = {rank: [call[2] for call in own["calls"]] for rank, own in shown["ranks"].items()}
    assert (numbers, shown["leftOut"]) == ({0: [2, 3], 13: [1, 2]}, 24 * 3 - 1 - 4)


def test_each_attempt_has_its_own_timeline_and_faults():
    timelines = Page(samples.data("restart")).timelines
    assert [(it["outcome"], len(it["faults"])) for it in timelines] == [("crash", 1), ("ok", 0)]


def test_an_older_file_has_its_calls_and_faults_and_marks_the_first_failed_call():
    (shown,) = Page(samples.data("stored")).timelines
    assert [len(own["calls"]) for own in shown["ranks"].values()] == [3, 2, 3]
    assert [fault["kind"] for fault in shown["faults"]] == ["stall"]
    assert (shown["divergence"]["seq"], shown["divergence"]["is_a_guess"]) == (3, True)


def test_a_rank_without_a_dump_is_not_said_to_be_killed():
    (shown,) = Page(samples.data("imported")).timelines
    assert shown["table"][shown["ranks"]["2"]["fate"]]["status"] == "no dump"
    assert (shown["nodes"][-1]["text"], shown["divergence"]["seq"]) == ("left no dump", 3)


def test_the_page_comes_from_a_findings_parts_and_not_from_its_text():
    data = samples.data("stall")
    data["findings"][0]["text"] = data["text"] = "only for a terminal"
    page = Page(data)
    assert "only for a terminal" not in page.words
    assert page.words.count("rank 2 stalled") == 1
    assert page.text_in("th") == ["rank 2", "ranks 0-1, 3"]
    assert page.text_in("pre", **{"class": "notes"})[0].startswith("injected: stall on rank 2")


def test_an_older_file_shows_its_whole_text_and_the_findings_that_it_had_no_room_for():
    data = json.loads(samples.LAST_RELEASE.read_text())
    data["findings"].append(data["findings"][0] | {"kind": "warning", "text": "left out"})
    assert Page(data).text_in("pre", **{"class": "card"}) == [data["text"], "left out"]


def test_a_page_of_an_exploration_says_how_it_went():
    scenario = {"world": 2, "data": False, "steps": ["barrier"]}
    page = Page(dryrank.explore(scenario, runs=2, workers=1).to_dict())
    assert page.text_in("h1")[0].startswith("nothing went wrong in ")
