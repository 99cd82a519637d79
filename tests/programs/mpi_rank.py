"""One rank of an MPI program: messages, collectives and each kind of window, small and large."""

from array import array

from mpi4py import MPI

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def values(rank, count):
    return array("q", range(rank << 32, (rank << 32) + count))


def zeros(count):
    return array("q", bytes(8 * count))


def of_all(count):
    return sum((values(rank, count) for rank in range(SIZE)), array("q"))


def check_messages(count):
    got = zeros(count)
    sends = [WORLD.Isend(values(RANK, count), RIGHT, tag=7), WORLD.Issend(values(9, count), RIGHT, tag=8)]
    status = MPI.Status()
    WORLD.Mprobe(tag=7, status=status).Recv(got)
    assert (status.source, got) == (LEFT, values(LEFT, count))
    WORLD.Recv(got, LEFT)
    assert got == values(9, count)
    MPI.Request.Waitall(sends)


def check_collectives(count):
    own, data = values(RANK, count), values(RANK, count)
    WORLD.Bcast(data, root=1)
    assert data == values(1, count)
    WORLD.Iallreduce(own, data, MPI.MAX).Wait()
    assert data == values(SIZE - 1, count)
    gathered = zeros(SIZE * count)
    WORLD.Allgather(own, gathered)
    assert gathered == of_all(count)
    WORLD.Alltoall(of_all(count), gathered)
    assert gathered == own * SIZE


def check_window(window, count, base=0):
    """It has `count` words at each rank, and at the right-hand one they start at `base`."""
    there = (base, count, MPI.INT64_T)
    own, ones, got = values(RANK, count), array("q", [1] * count), zeros(count)
    window.Fence()
    window.Put([own, MPI.INT64_T], RIGHT, there)
    window.Fence()
    window.Accumulate([ones, MPI.INT64_T], RIGHT, there, MPI.SUM)
    window.Fence(MPI.MODE_NOSUCCEED)
    window.Lock(RIGHT)
    window.Get([got, MPI.INT64_T], RIGHT, there)
    window.Unlock(RIGHT)
    assert got == values(RANK, count + 1)[1:]
    window.Free()


def check_windows(count):
    check_window(MPI.Win.Allocate(8 * count, comm=WORLD), count)
    memory = zeros(count)
    check_window(MPI.Win.Create(memory, comm=WORLD), count)
    assert memory == values(LEFT, count + 1)[1:]
    dynamic = MPI.Win.Create_dynamic(comm=WORLD)
    dynamic.Attach(memory)
    check_window(dynamic, count, WORLD.allgather(MPI.Get_address(memory))[RIGHT])


def check_atomics(rounds):
    memory = zeros(2)
    window = MPI.Win.Create(memory, disp_unit=8, comm=WORLD)
    one, old, tickets = [array("q", [1]), MPI.INT64_T], zeros(1), []
    window.Lock_all()
    for _ in range(rounds):
        window.Fetch_and_op(one, [old, MPI.INT64_T], 0)
        window.Flush(0)
        tickets.append(old[0])
    zero = [zeros(1), MPI.INT64_T]
    if RANK != 0:  # On a rank's own window, Open MPI 4.1 crashes before it calls any provider.
        window.Compare_and_swap(one, zero, [old, MPI.INT64_T], 0, 1)
    window.Unlock_all()
    assert sorted(WORLD.allreduce(tickets)) == list(range(SIZE * rounds))
    assert sorted(WORLD.allgather(old[0])[1:]) == [0] + [1] * (SIZE - 2)
    window.Free()


for words in 1, 1000, 300_000:
    check_messages(words)
    check_collectives(words)
    check_windows(words)
check_atomics(50)
WORLD.Barrier()
if RANK == 0:
    print(f"{SIZE} ranks agree")
