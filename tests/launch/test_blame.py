from rondel.launch.blame import Exit, judge, named, suspects

HOSTS = ["a", "a", "b"]


def test_ranks_that_the_launcher_stopped_are_not_blamed():
    exits = {0: Exit(0, 1), 1: Exit(-15, 3, stopped=True), 2: Exit(-9, 2, "Out of memory.")}
    blame = judge(exits, {1: 0.5}, None, HOSTS)
    assert (blame.status, blame.text) == (137, "rank 2 on b was killed by SIGKILL. Out of memory.")


def test_with_no_accusation_the_first_traceback_counts_not_the_first_exit():
    raised = {0: 1.2, 1: 1.3, 2: 1.0}
    assert suspects({0: Exit(1, 1.5)}, raised, None) == {2}
    blame = judge({0: Exit(1, 1.5), 2: Exit(4, 2.0)}, raised, None, HOSTS)
    assert (blame.status, blame.witness) == (4, 2)


def test_a_handled_traceback_is_no_failure():
    assert judge({0: Exit(5, 9), 2: Exit(-15, 11, stopped=True)}, {2: 1}, None, HOSTS).witness == 0


def test_an_accusation_alone_does_not_fail_a_job():
    assert judge({rank: Exit(0, 1) for rank in range(3)}, {}, {"rank": 1}, HOSTS).status == 0


def test_a_malformed_accusation_names_nobody():
    assert [named(cause, 3) for cause in (None, "x", {}, {"rank": 3}, {"rank": 2})] == [None] * 4 + [2]
