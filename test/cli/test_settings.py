import pytest


def values(shell, **settings):
    return {one["name"]: one for one in shell.json("info", "--settings", **settings)}


def start(shell, **keywords):
    return shell.tutti("perf", "barrier", "-i", 1, **keywords)


def test_the_environment_beats_the_file_which_beats_the_default(shell):
    (shell.folder / "job.conf").write_text("# first\nTIMEOUT=5s\nHOST_ID=file\n")
    got = values(
        shell, CONFIG_FILE="job.conf", HOST_ID="shell", JOB_KEY="hunter2", TICKET="hunter2"
    )
    found = [
        (got[name]["value"], got[name]["origin"]) for name in ("PROGRESS", "TIMEOUT", "HOST_ID")
    ]
    assert found == [
        ("caller", "default"),
        ("5s", "job.conf, line 2"),
        ("shell", "the environment"),
    ]
    assert "hunter2" not in str(got)


@pytest.mark.parametrize(
    "text",
    [
        "TUTTI_TIMEOUT=1.5m",
        "timeout = 1.5m  # a comment\n\n",
        "export TUTTI_TIMEOUT='1.5m'\n",
        '\ufeffTIMEOUT="1.5m"\r\nPROGRESS=Caller\r\nREPRODUCIBLE=Yes\r\nRECORDER_SIZE=4K\r\n',
        "TUNE=allreduce:4 KiB-1.5m:shm/ring\rTIMEOUT=1.5m\r",
    ],
)
def test_a_file_is_read_as_people_type_it(shell, text):
    (shell.folder / "job.conf").write_bytes(text.encode())
    assert values(shell, CONFIG_FILE="job.conf")["TIMEOUT"]["value"] == "1.5m"
    assert start(shell, CONFIG_FILE="job.conf").stderr == ""


def test_what_info_prints_is_a_settings_file(shell):
    given = {"TUNE": "allreduce:shm/ring; barrier:shm=7", "TIMEOUT": "2 min"}
    (shell.folder / "job.conf").write_text(shell.tutti("info", "--settings", **given).stdout)
    got = values(shell, CONFIG_FILE="job.conf")
    assert {name: got[name]["value"] for name in given} == given


@pytest.mark.parametrize(
    "line", ["TICKET: hunter2", "job_key hunter2", "tutti-ticket-hunter2", "tutti-ticket-hunter2=y"]
)
def test_a_mistyped_line_does_not_give_its_secret_away(shell, line):
    (shell.folder / "job.conf").write_text(line)
    said = start(shell, CONFIG_FILE="job.conf", status=None).stderr
    assert "job.conf, line 1" in said and "hunter2" not in said


def test_a_mistyped_name_gets_the_nearest_right_one(shell):
    assert "TUTTI_TIMEOUT" in start(shell, TIMOUT="5s").stderr


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("TIMEOUT", "soon", "TUTTI_TIMEOUT=soon (from the environment)"),
        ("TIMEOUT", "-1s", "above zero"),
        ("PROGRESS", "maybe", "caller or thread"),
        ("RECORDER_SIZE", "1000001", "1000000"),
        ("TUNE", "barrier:shm; allredoce:shm", "rule 2 at column 14"),
        ("TUNE", "1m-4k:shm", "1m-4k"),
        ("TUNE", "alltoall:shm/ring", "bruck"),
        ("TUNE", "shm=high", "high"),
        ("TUNE", "allreduce:shm/ring@4", "no radix"),
        ("TUNE", "shm;" * 1001, "1000 rules"),
        ("CONFIG_FILE", "absent.conf", "absent.conf"),
        ("CONFIG_FILE", "/dev/zero", "1 MiB"),
        ("PLUGIN_PATH", "absent", "absent"),
        ("EVENT_LOG", "absent/events", "absent/events"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_value_is_an_error_that_points_at_it(shell, name, value, named):
    assert named in start(shell, status=1, **{name: value}).stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [(b"\nTIMEOUT\n", "line 2"), (b'HOST_ID="a\n', "quotes"), ("A=1".encode("utf-16"), "UTF-16")],
)
def test_a_bad_file_is_an_error_that_points_into_it(shell, text, named):
    (shell.folder / "job.conf").write_bytes(text)
    assert named in start(shell, status=1, CONFIG_FILE="job.conf").stderr


def test_the_manual_has_the_table_of_settings(shell, source):
    table = shell.tutti("info", "--settings", "--markdown").stdout
    assert table in (source / "docs/settings.md").read_text()
