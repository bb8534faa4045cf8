import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rondel import DeadlockError, HorovodInternalError, MismatchError


def test_rings_tags_and_crossed_calls_give_gloos_results(like_gloo):
    def run(group):
        rank, got = dist.get_rank(), torch.zeros(6, 100_000)
        sent, after, before = torch.arange(6e5).view(6, -1) + rank, (rank + 1) % 3, (rank - 1) % 3
        ring = [dist.P2POp(dist.isend, sent[0], after, group), dist.P2POp(dist.irecv, got[0], before, group)]
        works = dist.batch_isend_irecv(ring)
        works += [dist.isend(sent[row], before, group, tag) for row, tag in ((1, 7), (2, 8), (3, 7))]
        dist.barrier(group)
        works += [dist.irecv(got[row], after, group, tag) for row, tag in ((1, 8), (2, 7), (3, 7))]
        for work in works[::-1]:
            work.wait()
        if rank == 2:
            dist.send(sent[4], 0, group)
        if rank == 0:
            assert dist.recv(got[4], 2, group) == 2
        return got

    like_gloo(run)


def test_recv_from_any_rank_names_each_sender_once(in_group, transport):
    def run():
        rank, got = dist.get_rank(), torch.zeros(4, 2).T
        if rank:
            dist.send(torch.full([4], rank + 10.0), 0, tag=1)
            dist.barrier()
            return dist.send(torch.full([4], float(rank)), 0)
        early = [dist.irecv(row, tag=1) for row in got]
        dist.barrier()  # which the senders reach only if those two go on in the background
        for work, row in zip(early, got, strict=True):
            assert work.wait() and work.is_completed() and row.tolist() == [work._source_rank() + 10] * 4
        assert sorted(got[:, 0].tolist()) == [11, 12]
        return sorted((dist.recv(row), row[0].item()) for row in got)

    assert in_group(3, transport, run)[0] == [(1, 1), (2, 2)]


def test_sends_that_cannot_succeed_raise_on_both_ranks(in_group, transport):
    def run():
        rank = dist.get_rank()
        with pytest.raises(MismatchError, match=r"rank 0 .*float32 \[2\].*\n +rank 1 .*float32 \[3\]"):
            (dist.recv if rank else dist.send)(torch.ones(2 + rank), 1 - rank)
        with pytest.raises(DeadlockError, match="send/recv"):
            dist.send(torch.ones(2), 1 - rank)

    in_group(2, transport, run)


def test_a_wait_that_times_out_can_be_repeated(in_group):
    def run():
        got = torch.zeros(2)
        works = [dist.irecv(got[:1], 1), dist.irecv(got[1:], tag=1)] if dist.get_rank() == 0 else []
        for work in works:
            with pytest.raises(HorovodInternalError, match=r"within 0\.01 s"):
                work.wait(timedelta(seconds=0.01))
            assert not work.is_completed()
        dist.barrier()
        for tag in () if works else (0, 1):
            dist.send(torch.tensor(tag + 5.0), 0, tag=tag)
        assert all(work.wait() for work in works)
        return got.tolist()

    assert in_group(2, "shm", run)[0] == [5, 6]


def test_a_timeout_of_centuries_means_no_limit(in_group):
    def run():
        group, got = dist.new_group(timeout=timedelta(days=200_000)), torch.tensor(float(dist.get_rank()))
        if dist.get_rank():
            time.sleep(0.1)  # so that the other has to wait
            return dist.send(got, 0, group)
        return dist.recv(got, group=group), got.item()

    assert in_group(2, "shm", run)[0] == (1, 1)


def test_an_isend_goes_on_while_its_rank_makes_no_call(in_group, transport, tmp_path):
    def run():
        rank, sent = dist.get_rank(), torch.tensor([3.0])
        if rank:
            dist.recv(got := torch.zeros(1), 0)
            (tmp_path / "received").touch()
            return got.item()
        work = dist.isend(sent, 1)
        while not (tmp_path / "received").exists():
            time.sleep(0.005)
        return work.wait()

    assert in_group(2, transport, run) == [True, 3]


def test_a_recv_from_any_rank_is_checked_and_ends_with_its_group(in_group, transport):
    def run():
        rank, group = dist.get_rank(), dist.new_group()
        if rank < 2:
            with pytest.raises(MismatchError, match=r"rank 0 .*float32 \[2\].*\n +rank 1 .*float32 \[3\]"):
                dist.send(torch.ones(3), 0) if rank else dist.recv(torch.ones(2))
        work = dist.irecv(torch.ones(1), group=group)
        dist.destroy_process_group(group)
        with pytest.raises(HorovodInternalError, match="destroyed before any rank sent"):
            work.wait()

    in_group(3, transport, run)


def test_a_rank_can_send_to_itself(in_group):
    def run():
        me, sent, got = dist.get_rank(), torch.arange(12.0).view(3, 4), torch.zeros(4, 3).T
        batch = [dist.P2POp(dist.irecv, got[0], me, tag=1), dist.P2POp(dist.irecv, got[1], 1 - me)]
        batch += [dist.P2POp(dist.isend, sent[2], me), dist.P2POp(dist.isend, sent[0], me, tag=1)]
        batch += [dist.P2POp(dist.isend, sent[1], 1 - me), dist.P2POp(dist.irecv, got[2], me)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        with pytest.raises(DeadlockError, match="from itself"):
            dist.irecv(got[0], me).wait()
        with pytest.raises(MismatchError, match=r"sends itself torch.float32 \[3, 4\]"):
            dist.isend(sent, me)
        return torch.equal(got, sent)

    assert in_group(2, "shm", run) == [True, True]
