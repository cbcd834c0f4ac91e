"""The page of `tutti diagnose --html`, as an HTML parser sees it."""

import json
import re
from html.parser import HTMLParser

import pytest
from test_diagnose import start_stuck_job

# None of these can run code or fetch anything, as long as it has only these attributes.
TAGS = """html head meta title style body h1 h2 p div span b bdi q a code pre ul li dl dt dd
    details summary figure figcaption table thead tr th td footer"""
ATTRIBUTES = "lang charset http-equiv name content class id href scope colspan aria-label"
NEVER_CLOSED = {"meta", "li", "dt", "dd"}
SECOND = 10**9


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, dict(attributes), []
        self.classes = self.attributes.get("class", "").split()

    def all(self, name=None):
        """The elements below it, in order, that have this tag or class."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                found += [child] * (name in (None, child.tag, *child.classes)) + child.all(name)
        return found

    @property
    def text(self):
        return "".join(one if isinstance(one, str) else one.text for one in self.children)


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", [])]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, attributes)
        self.open[-1].children.append(element)
        if tag not in NEVER_CLOSED:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)

    def handle_comment(self, data):
        pytest.fail(f"a comment: {data}")


def parse(text):
    """Also checks that the page is well formed, and stands alone."""
    parser = Parser()
    parser.feed(text)
    (page,) = parser.open
    for element in page.all():
        assert element.tag in TAGS.split() and set(element.attributes) <= set(ATTRIBUTES.split())
        assert element.attributes.get("href", "#").startswith("#")
    (style,) = page.all("style")
    assert not re.search(r"url\(|@import|@font-face|image", style.text)
    (policy,) = (one.attributes for one in page.all("meta") if "http-equiv" in one.attributes)
    assert policy["http-equiv"] == "Content-Security-Policy"
    assert policy["content"].startswith("default-src 'none';")
    assert not re.search("[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", text)
    for figure in page.all("figure"):
        (table,), (legend,) = figure.all("table"), figure.all("legend")
        for kind in ("mark", "state"):
            assert {one.text for one in table.all(kind)} == {one.text for one in legend.all(kind)}
    return page


def page_of(shell, *arguments, status=1):
    shell.tutti("diagnose", *arguments, "--html", "page.html", status=status)
    return parse((shell.folder / "page.html").read_bytes().decode())


def mark_of(element):
    """Its word, without the sign."""
    return "".join(mark.text.split(" ", 1)[1] for mark in element.all("mark"))


def rows_of(figure):
    """For each row: its ranks, its mark, and the marks of its cells by the column's heading."""
    head, *rows = figure.all("tr")
    columns = [one.text for one in head.all("th")[1:]]
    found = []
    for row in rows:
        (header,) = row.all("th")
        cells = zip(columns, row.all("td"), strict=not row.all("no-dump"))
        marks = {column: mark_of(cell) for column, cell in cells if mark_of(cell)}
        found.append((header.all("name")[0].text, mark_of(header), marks))
    return found


def rows(page):
    (figure,) = page.all("figure")
    return rows_of(figure)


def heading(page):
    (title,) = page.all("h1")
    return title.text


# ---- Real jobs ----


def test_a_mismatch_is_told_in_words_and_then_marked(shell, source):
    dumps = source / "test/data/dumps-1.0"
    page = page_of(shell, dumps)
    assert rows(page) == [
        ("rank 2", "differs", {"#4": "differs"}),
        ("rank 0", "", {}),
        ("rank 1", "", {}),
    ]
    (finding,), (cell,) = page.all("finding"), page.all("odd")
    (job,) = shell.json("diagnose", dumps, status=1)["jobs"]
    assert finding.text == job["findings"][0]["text"]
    assert page.all().index(finding) < page.all().index(page.all("figure")[0])
    assert "allreduce 2 x float32, sum metrics" in cell.all("summary")[0].text
    assert "shm/inline" in cell.all("dl")[0].text


def test_stored_dumps_of_a_stuck_agreement(shell, source):
    page = page_of(shell, source / "test/data/dumps-1.1")
    assert rows(page) == [("rank 1", "missing", {}), ("rank 0", "", {})]
    assert 'waiting in tutti_team_agree on team "world"' in page.all("tr")[2].text


def test_stored_dumps_with_a_present_stack(shell, source):
    dumps = source / "test/data/dumps-1.2"
    page = page_of(shell, dumps)
    assert [row[:2] for row in rows(page)] == [("rank 1", "missing"), ("rank 0", "")]
    stack = json.loads((dumps / "rank1.json").read_text())["present_stack"]
    assert page.all("finding")[0].all("pre")[0].text == stack
    assert rows(page_of(shell, dumps / "rank0.json"))[0] == ("rank 1", "waited for", {})


def page_of_stuck_job(shell, ranks, body):
    start_stuck_job(shell, ranks, body)
    return page_of(shell, "--job", shell.folder.name)


def test_a_running_job_shows_the_call_that_a_rank_has_not_made(shell):
    page = page_of_stuck_job(shell, 3, "sleep(600) if rank == 1 else barrier(other)")
    assert rows(page)[0] == ("rank 1", "missing", {"#2": "missing"})
    assert [cell.all("state")[0].text[2:] for cell in page.all("td")[1::2]] == [
        "not called",
        "waiting",
        "waiting",
    ]


def test_a_deadlock_between_teams_has_a_picture_of_each(shell):
    page = page_of_stuck_job(shell, 2, "barrier(other if rank else world)")
    assert "wait for each other" in page.all("finding")[0].text
    pictures = {one.all("figcaption")[0].text: rows_of(one) for one in page.all("figure")}
    assert pictures == {
        'Team "world", 2 ranks': [
            ("rank 0", "deadlocked", {"#3": "deadlocked"}),
            ("rank 1", "deadlocked", {"#3": "missing"}),
        ],
        'Team "other", 2 ranks': [
            ("rank 0", "deadlocked", {"#2": "missing"}),
            ("rank 1", "deadlocked", {"#2": "deadlocked"}),
        ],
    }


def test_a_lost_rank_is_marked_although_it_left_no_dump(shell):
    body = "barrier()\nif rank == 1: sleep(0.3); os._exit(5)\nbarrier()"
    shell.job(3, body, DUMP_DIR="dumps", status=5)
    page = page_of(shell, "dumps")
    assert heading(page) == "A rank was lost"
    assert rows(page) == [("rank 1", "lost", {}), ("rank 0", "", {}), ("rank 2", "", {})]


def test_the_rank_that_aborted_is_marked(shell):
    body = """
        barrier()
        if rank == 1: sleep(0.3); lib.tutti_team_abort(world, b"a drill")
        barrier()
    """
    shell.job(2, body, DUMP_DIR="dumps", status=1)
    assert rows(page_of(shell, "dumps")) == [("rank 1", "aborted", {}), ("rank 0", "", {})]


def test_users_text_stays_text(shell):
    text = (
        b"</title></style><script>x</script><!-- &lt; \"' \x1b\xc2\x9b\xe2\x80\xae\xff %s\xc3\xa9"
    )
    shown = "</title></style><script>x</script><!-- &lt; \"' " + "\ufffd" * 4 + " %s\u00e9"
    body = f"allreduce(1 + rank, split(0, {text!r}), label={text!r})"
    shell.job(2, body, DUMP_DIR="dumps", JOB_ID=text.decode(errors="surrogateescape"), status=1)
    page = page_of(shell, "dumps")
    for name in ("title", "job", "finding", "figcaption", "odd"):
        assert shown in page.all(name)[0].text, name


# ---- Dumps that the tests write, for sizes and cases that are costly to run ----


def call(sequence, count=1, state="completed", team="world", **fields):
    arguments = {"collective": "allreduce", "call": f"allreduce({count} x float32, sum)"}
    times = {"posted_ns": SECOND} | ({"ended_ns": 2 * SECOND} if state == "completed" else {})
    return {"team": team, "sequence": sequence, "state": state} | arguments | times | fields


def receive(peer):
    return call(0, state="started", collective="recv", call="", peer=peer, tag=7)


def write_job(shell, size, calls_of, teams_of=None, name="job", **fields):
    """calls_of(rank) gives the entries, or None for no dump; teams_of(rank) changes `pg_config`."""
    (shell.folder / "dumps").mkdir(exist_ok=True)
    for rank in range(size):
        entries = calls_of(rank)
        if entries is None:
            continue
        teams = teams_of(rank) if teams_of else {"world": {}}
        for key, given in teams.items():
            own = [one for one in entries if one["team"] == key]
            done = [one["sequence"] for one in own if one["state"] == "completed"]
            teams[key] = {"name": key, "status": "ok", "completed": max(done, default=0)}
            teams[key] |= {"posted": max((one["sequence"] for one in own), default=0)}
            teams[key] |= given if "ranks" in given else given | {"ranks": list(range(size))}
        dump = {"format": "tutti-dump", "version": "1.2", "job_id": name, "context": name}
        dump |= {"rank": rank, "size": size, "host": "h", "pid": 1, "time_ns": 9 * SECOND} | fields
        dump |= {"pg_config": teams, "entries": entries}
        (shell.folder / f"dumps/{name}-{rank}.json").write_text(json.dumps(dump))


def test_ranks_that_did_the_same_share_a_row_below_the_odd_one(shell):
    history = [call(sequence) for sequence in range(1, 40)]
    write_job(shell, 256, lambda rank: [*history, call(40, 1 + (rank == 137), "failed")])
    page = page_of(shell, "dumps")
    assert rows(page) == [
        ("rank 137", "differs", {"#40": "differs"}),
        ("ranks 0-136, 138-255", "", {}),
    ]
    assert len(page.all("td")) == 2 * 6


def test_a_long_ring_of_receives_is_one_deadlocked_row(shell):
    write_job(shell, 256, lambda rank: [receive((rank + 1) % 256)])
    page = page_of(shell, "dumps")
    assert heading(page) == "The ranks are deadlocked"
    assert page.all("finding")[0].text.endswith("15 -> (240 more) -> 0.")
    assert rows(page) == [("ranks 0-255", "deadlocked", {"last message": "deadlocked"})]
    assert "recv from rank r+1, tag 7" in page.all("odd")[0].text


@pytest.mark.parametrize("peer_of", [lambda rank: (rank + 1) % 256, lambda rank: 137])
def test_of_many_waits_the_rank_at_their_end_is_named_and_marked(shell, peer_of):
    write_job(shell, 256, lambda rank: [] if rank == 137 else [receive(peer_of(rank))])
    page = page_of(shell, "dumps")
    assert "waited for rank 137:" in page.all("finding")[0].text
    assert rows(page) == [("rank 137", "waited for", {}), ("ranks 0-136, 138-255", "", {})]


@pytest.mark.parametrize(("third", "is_deadlock"), [([], False), ([receive(0)], True)])
def test_a_receive_from_any_rank_is_deadlocked_only_if_all_wait(shell, third, is_deadlock):
    write_job(shell, 3, [[receive(-1)], [receive(0)], third].__getitem__)
    assert (heading(page_of(shell, "dumps")) == "The ranks are deadlocked") == is_deadlock


def test_ranks_without_a_dump_are_only_suspected(shell):
    write_job(shell, 16, lambda rank: [call(1, state="started")] if rank < 8 else None)
    assert rows(page_of(shell, "dumps")) == [("ranks 8-15", "suspected", {}), ("ranks 0-7", "", {})]


def test_a_rank_that_timed_out_and_destroyed_its_team_is_not_missing(shell):
    gone = {"status": "timeout", "posted": None, "completed": None}
    calls = [[call(1), call(2, state="failed")], [call(1)]]
    write_job(shell, 2, calls.__getitem__, lambda rank: {"world": gone})
    assert rows(page_of(shell, "dumps")) == [
        ("rank 1", "missing", {"#2": "missing"}),
        ("rank 0", "", {}),
    ]


def test_a_failure_leads_the_waits_that_it_explains(shell):
    lost = {"status": "peer_lost", "error": "rank 1 (host h, pid 1) was lost"}
    calls = [[call(1, state="started", team="half")], None]
    write_job(shell, 2, calls.__getitem__, lambda rank: {"half": {}, "world": lost})
    page = page_of(shell, "dumps")
    assert heading(page) == "A rank was lost" and "was lost" in page.all("finding")[0].text


def test_a_cut_dump_and_a_file_that_is_none_are_shown_as_such(shell):
    write_job(shell, 3, lambda rank: [call(1), call(2, 1 + rank, "failed")])
    cut = shell.folder / "dumps/job-2.json"
    cut.write_text(cut.read_text()[:-20])
    (shell.folder / "dumps/<i>.json").write_text("{}")
    page = page_of(shell, "dumps")
    assert [row[1] for row in rows(page)] == ["differs", "differs", ""]
    assert re.search("rank 2.*cut off.*completed.*not recorded", page.all("tr")[3].text)
    notes = page.all("notes")[0].text
    assert "<i>.json was skipped" in notes and "job-2.json was read only up to" in notes


def test_every_text_of_a_dump_is_escaped(shell):
    bad = "<i>\x07"
    texts = dict.fromkeys(("collective", "label", "stack", "type", "algorithm", "state"), bad)
    team = dict.fromkeys(("name", "desc", "status", "error", "agreeing_in"), bad)
    team |= {"agreeing_for_ns": 5 * SECOND}
    entries = [call(1, call=f"{bad}({bad})", src_bytes=4) | texts, receive(0) | texts]
    write_job(
        shell, 20, lambda rank: entries[: 1 + (rank > 0)], lambda rank: {"world": team}, host=bad
    )
    assert page_of(shell, "dumps").all("td")[0].text.count("<i>\ufffd") == 7


def test_without_a_fault_the_late_rank_is_marked(shell):
    write_job(shell, 3, lambda rank: [call(1, posted_ns=SECOND + 5000 * (rank == 2))])
    page = page_of(shell, "dumps", status=0)
    assert heading(page) == "No fault found" and not page.all("fault")
    assert rows(page) == [("rank 2", "often last", {}), ("rank 0", "", {}), ("rank 1", "", {})]


def test_a_job_without_calls_has_a_page(shell):
    write_job(shell, 1, lambda rank: [])
    assert "No call was recorded" in page_of(shell, "dumps", status=0).text


def test_the_latest_job_leads_and_a_fault_in_any_sets_the_status(shell):
    write_job(shell, 2, lambda rank: [call(1, 1 + rank)], name="old")
    write_job(shell, 1, lambda rank: [call(1)], name="new", time_ns=10 * SECOND)
    page = page_of(shell, "dumps", status=1)
    (earlier,) = page.all("earlier")
    assert heading(page) == "No fault found" and "Job new" in page.all("job")[0].text
    assert earlier.text.startswith("The ranks made different calls. Job old")
    assert [row[1] for row in rows(earlier)] == ["differs", "differs"]


def test_the_page_stays_small_with_thousands_of_ranks_and_teams(shell):
    def teams_of(rank):
        return {f"team{rank // 2:04}": {"ranks": [rank // 2 * 2, rank // 2 * 2 + 1]}}

    write_job(
        shell, 3000, lambda rank: [call(1, 1 + rank, team=f"team{rank // 2:04}")], teams_of=teams_of
    )
    page = page_of(shell, "dumps")
    assert (shell.folder / "page.html").stat().st_size < 50_000
    assert len(page.all("figure")) == 8 and "1498 more findings" in page.text
    assert "Only the first 8 teams" in page.text


def test_rows_are_limited_when_no_two_ranks_are_alike(shell):
    write_job(shell, 300, lambda rank: [call(1, 1 + (rank >= 200), label=f"of {rank}")])
    page = page_of(shell, "dumps")
    assert [row[1] for row in rows(page)] == ["differs"] * 12 + [""] * 12
    assert "no room for 276 more ranks, of which 88 would be marked" in page.text


# ---- The option ----


@pytest.fixture
def dumps(shell):
    write_job(shell, 2, lambda rank: [call(1, 1 + rank)])


@pytest.mark.usefixtures("dumps")
@pytest.mark.parametrize("options", [(), ("--json",), ("--export-torch", "torch")])
def test_the_page_comes_beside_the_other_outputs(shell, options):
    beside = shell.tutti("diagnose", "dumps", "--html=page.html", *options, status=1)
    assert (shell.folder / "torch/trace_0").exists() == ("torch" in options)
    assert beside.stdout == shell.tutti("diagnose", "dumps", *options, status=1).stdout
    printed = shell.tutti("diagnose", "--html", "-", "dumps", status=1).stdout
    assert printed == (shell.folder / "page.html").read_text() and rows(parse(printed))


@pytest.mark.usefixtures("dumps")
@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("--html dumps/job-0.json dumps/job-1.json", 2, "name of the page"),
        ("dumps --html --json", 2, "name of the page"),
        ("--html dumps", 2, "the word after --html"),
        ("dumps --html - --json", 2, "would both print"),
        ("dumps --html=", 2, "empty name"),
        ("dumps --html dumps", 1, "it is a folder"),
        ("dumps --html absent/page.html", 1, "its folder does not exist"),
        ("absent --html -", 1, "absent was skipped"),
    ],
)
def test_a_wrong_use_writes_nothing(shell, arguments, status, said):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in shell.folder.rglob("*")}

    before = files()
    done = shell.tutti("diagnose", *arguments.split(), status=status)
    assert said in done.stderr and done.stdout == "" and files() == before


def test_dumps_without_a_recorder_do_not_deny_that_a_call_is_stuck(shell):
    shell.job(2, "barrier(); dump()", DUMP_DIR="dumps", RECORDER_SIZE=0)
    words = shell.tutti("diagnose", "dumps", "--html", "page.html").stdout
    for text in (words, (shell.folder / "page.html").read_text()):
        assert "TUTTI_RECORDER_SIZE=0" in text and "no call has waited" not in text
