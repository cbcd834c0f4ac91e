import pytest


def rows(shell, *options, **settings):
    return shell.json("info", "--scores", *options, **settings)["rows"]


def winners(table, collective):
    return [row for row in table if row["collective"] == collective and row["wins"]]


def test_the_score_table_says_where_each_row_came_from(shell):
    (shell.folder / "job.conf").write_text("\nTUNE=barrier:ranks=4:hosts=2:ucx/dissemination@4\n")
    table = rows(shell, "-n", 4, "--hosts", 2, CONFIG_FILE="job.conf")
    (barrier,) = winners(table, "barrier")
    assert barrier["algorithm"] == "ucx/dissemination@4"
    assert barrier["origin"] == "rule 1 of TUTTI_TUNE (job.conf, line 2)"
    assert {row["origin"] for row in winners(table, "allreduce")} == {
        "offered by hier",
        "the cost model",
    }
    for other in (("-n", 4), ("-n", 6, "--hosts", 2), ("-n", 4, "--hosts", 4)):
        assert (
            "rule"
            not in winners(rows(shell, *other, CONFIG_FILE="job.conf"), "barrier")[0]["origin"]
        )
    assert "shm/inline" in shell.tutti("info", "--scores", "-n", 2).stdout


def test_tuning_undoes_a_rule_that_is_many_times_slower(shell):
    """A barrier over TCP takes tens of times as long as one in shared memory, on any machine."""
    options = ("tune", "-n", 2, "-c", "barrier", "-t", "20s", "-o", "tuned.conf")
    done = shell.tutti(*options, TUNE="barrier:ucx")
    assert "s left" in done.stderr
    assert (shell.folder / "tuned.conf").read_text().startswith("# tutti-settings 1.0\n")
    (barrier,) = winners(rows(shell, "-n", 2, CONFIG_FILE="tuned.conf"), "barrier")
    assert barrier["algorithm"].startswith("shm/") and "rule 2" in barrier["origin"]
    assert winners(rows(shell, "-n", 3, CONFIG_FILE="tuned.conf"), "barrier")[0][
        "algorithm"
    ].startswith("ucx/")


def test_a_short_budget_ends_early_and_still_gives_a_file(shell):
    result = shell.json("tune", "-n", 4, "--hosts", 2, "-t", "2s", "-e", "1G", "-o", "tuned.conf")
    assert result["covered_bytes"] < 1 << 27
    assert all(rule["gain"] >= 1.1 for rule in result["rules"])
    shell.tutti(
        "perf", "allreduce", "-n", 4, "--hosts", 2, "-e", "1K", "-i", 1, CONFIG_FILE="tuned.conf"
    )


def test_the_link_is_measured_on_several_hosts_and_given_figures_are_kept(shell):
    def tune(*layout, **settings):
        shell.tutti("tune", *layout, "-c", "barrier", "-t", "1s", "-o", "tuned.conf", **settings)
        return shell.json("info", "--scores", "-n", 2, "--hosts", 2, CONFIG_FILE="tuned.conf")[
            "link"
        ]

    link = tune("-n", 5, "--hosts", 2, NET_LINK="per-message=77us")
    assert link["origin"] == "from TUTTI_NET_LINK (tuned.conf, line 3)"
    assert link["per_message_us"] == 77 and link["capacity"] in (1, 2) and link["latency_us"] > 0
    assert tune("-n", 1, CONFIG_FILE="tuned.conf") == link


def test_the_measured_bandwidth_is_that_of_a_limited_link(shell, network):
    network("""
        tc -n h0 qdisc add dev eth0 root tbf rate 40mbit burst 4k latency 500ms
        export TUTTI_SIZE=2 TUTTI_ROOT=10.77.0.1:7700 TUTTI_JOB_KEY=key
        TUTTI_RANK=1 ip netns exec h1 tutti tune -c barrier -t 2s -o tuned.conf &
        TUTTI_RANK=0 ip netns exec h0 tutti tune -c barrier -t 2s -o tuned.conf
        wait $!""")
    link = shell.json("info", "--scores", "-n", 2, "--hosts", 2, CONFIG_FILE="tuned.conf")["link"]
    # A busy machine moves it some way, and the devices' own figure is 660 times as high.
    assert 5e6 / 50 < link["bytes_per_second"] < 5e6 * 50


def test_an_unwritable_file_is_refused_before_the_work(shell):
    done = shell.tutti("tune", "-o", "absent/tuned.conf", status=1)
    assert "absent/tuned.conf" in done.stderr and "s left" not in done.stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [("# tutti-settings 2.0\n", "newer"), ("TIMEOUT+=1s", "+="), ("TUNE+=shm\n" * 40000, "64 KiB")],
    ids=["newer", "plus", "long"],
)
def test_a_file_that_cannot_be_honoured_is_refused(shell, text, named):
    (shell.folder / "job.conf").write_text(text)
    assert named in shell.tutti("info", "--settings", CONFIG_FILE="job.conf", status=1).stderr


def test_plans_and_phases_reach_a_hundred_thousand_ranks(shell):
    ring = shell.json("plan", "allreduce", "ring", "-n", 100000, "-b", 10**9)
    assert (ring["rounds"], ring["bytes_moved"]) == (199998, 1999980000)
    split = shell.json("plan", "allreduce", "split", "-n", 100000, "--hosts", 12500, "-b", "1G")
    assert [(phase["collective"], phase["ranks"]) for phase in split["phases"]] == [
        ("reduce_scatter", 8),
        ("allreduce", 12500),
        ("allgather", 8),
    ]
    assert split["seconds"] > 2**30 * 2 * 0.3e-9 * 0.9  # each byte leaves a host twice


def test_an_end_below_the_first_size_still_tunes_that_size(shell):
    result = shell.json("tune", "-c", "allreduce", "-e", 4, "-o", "tuned.conf")
    assert result["covered_bytes"] == 8
