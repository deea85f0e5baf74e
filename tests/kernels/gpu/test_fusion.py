import torch

from moonlet.kernels.gpu.fusion import launches
from moonlet.kernels.gpu.task import Task


def planned(*lines):
    """A line is a task's name, how it joins, the tensors that it reads and those that it writes."""
    tensors = {name: torch.zeros(2) for name in "abcdef"}
    joins = {"product": "beside", "row": "beside or after", "alone": None}
    tasks = [
        Task(name, 1, tuple(tensors[x][1:] for x in reads + writes), None, tuple(map(tensors.get, writes)), joins[kind])
        for name, kind, reads, writes in map(str.split, lines)
    ]
    return [[[task.kernel for task in part] for part in (each.beside, each.after)] for each in launches(tasks)]


def test_a_shared_expert_runs_beside_the_routed_ones():
    lines = "up product a b", "down product b c", "router product a d", "route row d e", "experts product ae f"
    assert planned(*lines) == [[["up", "router"], ["route"]], [["down", "experts"], []]]


def test_a_task_waits_for_those_that_read_or_write_what_it_writes():
    assert planned("reader product a b", "writer product c a", "again product d a") == [
        [[name], []] for name in ("reader", "writer", "again")
    ]


def test_a_product_waits_for_a_task_that_follows_another():
    assert planned("first product a b", "norm row b c", "next product c d") == [[["first"], ["norm"]], [["next"], []]]


def test_nothing_joins_a_task_that_runs_alone():
    assert planned("attention alone a b", "norm row b c", "other product d e") == [
        [["attention"], []],
        [["norm", "other"], []],
    ]
