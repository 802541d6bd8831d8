"""Communicators from Python, and how ranks find each other under each launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from helpers import SIMULATED, eventually, framework, run_script, upload

import tenure

PATH = {"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path])}

# Each rank of a test shares the first GPU, so NCCL must take them for several machines.
START = """
import os, numpy as np, tenure
from helpers import upload
os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
gpu = tenure.Device.cuda(0)
world = tenure.Communicator.from_environment(gpu, start_timeout=50, timeout=50)
stream = gpu.create_stream()
def up(*values): return upload(gpu, np.array(values, np.int32))
def down(tensor):
    stream.synchronize()
    return np.from_dlpack(tensor, device="cpu", copy=True).tolist()
"""
SUM = f"""{START}
x = up(world.rank + 1)
world.all_reduce(stream, x)
os.write(1, f"{{world.rank}} {{tenure.Communicator.local_rank()}} {{down(x)}}\\n".encode())
"""


@pytest.fixture(autouse=True)
def nccl(gpu):
    try:
        tenure.Communicator.create_id()
    except tenure.Unavailable:
        if os.environ.get("TENURE_REQUIRE_GPU"):
            raise
        pytest.skip("needs NCCL")


@contextlib.contextmanager
def strangers(count):
    """Listeners of the test's own on consecutive ports, which they say nothing on."""
    while True:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            made = [stack.enter_context(socket.create_server(("127.0.0.1", 0)))]
            first = made[0].getsockname()[1]
            for port in range(first + 1, first + count):
                made.append(stack.enter_context(socket.create_server(("127.0.0.1", port))))
            stack = stack.pop_all()
            break
    with stack:
        yield first, made


def free_port():
    """One with the eight after it free too."""
    with strangers(9) as (first, _):
        return first


def torch_like(rank, size=2, port=None):
    names = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "MASTER_ADDR": "localhost"}
    return {name: str(value) for name, value in (names | {"MASTER_PORT": port}).items()}


def run_ranks(source, environments):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-B", "-c", source],
            env=os.environ | PATH | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            text=True,
        )
        for environment in environments
    ]
    outputs = [rank.communicate(timeout=120)[0].strip() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * len(ranks)
    return outputs


def test_every_collective_gives_the_right_values():
    body = """
        me, other = world.rank, 1 - world.rank
        assert repr(world) == f"<tenure.Communicator rank {me} of 2 on cuda:0>"
        def check(call, expected):
            to = up(0, 0)
            call(to, up(1 + 10 * me, 2 + 10 * me))
            assert down(to) == expected[me], down(to)
        def swap(to, source):
            with world.group():
                world.send(stream, source, other)
                world.receive(stream, to, other)
        check(lambda to, x: world.all_reduce(stream, to, x, reduction="max"), [[11, 12]] * 2)
        check(lambda to, x: world.reduce(stream, None if me else to, x, 0), [[12, 14], [0, 0]])
        check(lambda to, x: world.broadcast(stream, to if me else x, 0), [[0, 0], [1, 2]])
        check(lambda to, x: world.all_gather(stream, to, x[0]), [[1, 11]] * 2)
        check(lambda to, x: world.reduce_scatter(stream, to[:1], x), [[12, 0], [14, 0]])
        check(lambda to, x: world.all_to_all(stream, to, x), [[1, 11], [2, 12]])
        check(swap, [[11, 12], [1, 2]])
        part = world.split(None if me else 0)
        print(part and part.size)
    """
    port = free_port()
    environments = [torch_like(rank, port=port) for rank in range(2)]
    assert run_ranks(START + textwrap.dedent(body), environments) == ["1", "None"]


LAUNCHERS = {
    "open mpi": lambda rank: {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": 3,
        "OMPI_COMM_WORLD_LOCAL_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 3,
        "PMIX_NAMESPACE": os.getpid(),
        # Those of the daemon that started it.
        "SLURM_STEP_NUM_TASKS": 1,
        "SLURM_PROCID": 0,
    },
    "mpich": lambda rank: {
        "PMI_RANK": rank,
        "PMI_SIZE": 3,
        "MPI_LOCALRANKID": rank,
        "MPI_LOCALNRANKS": 3,
    },
    "pmi": lambda rank: {
        "PMI_RANK": rank,
        "PMI_SIZE": 3,
        "PMI_LOCAL_RANK": rank,
        "MASTER_ADDR": "localhost",
    },
    "open mpi and a wrapper": lambda rank: (
        LAUNCHERS["open mpi"](rank) | {"RANK": rank, "WORLD_SIZE": 3}
    ),
    "srun": lambda rank: {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": " 3\r",
        "SLURM_LOCALID": rank,
        "SLURM_STEP_NUM_NODES": 2,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2,7],other",
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 0,
    },
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_start_under_the_variables_of(launcher):
    if not SIMULATED and launcher != "srun":
        pytest.skip("NCCL is slow to start, and sees no difference between launchers")
    port = {"MASTER_PORT": free_port()}
    environments = [LAUNCHERS[launcher](rank) | port for rank in (2, 1, 0)]
    assert run_ranks(SUM, environments) == ["2 2 [6]", "1 1 [6]", "0 0 [6]"]


def test_ranks_start_under_torchrun(tmp_path):
    framework("torch")
    (script := tmp_path / "sum.py").write_text(SUM)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, "-B", *launch, f"--master-port={free_port()}", script],
        env=os.environ | PATH,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert sorted(done.stdout.splitlines()) == ["0 0 [3]", "1 1 [3]"], done.stderr


def test_the_first_of_two_machines_may_call_itself_localhost():
    if not SIMULATED:
        pytest.skip("NCCL is slow to start, and has no part in this")
    port = free_port()
    first = {"LOCAL_WORLD_SIZE": 2}
    second = {"LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.2"}
    environments = [
        torch_like(rank, 3, port) | machine for rank, machine in enumerate([first, first, second])
    ]
    assert run_ranks(SUM, environments) == ["0 0 [6]", "1 1 [6]", "2 0 [6]"]


def beneath_a_wrapper(nodes):
    names = {"PROCID": 0, "STEP_NUM_TASKS": 2, "LOCALID": 0, "STEP_NUM_NODES": nodes}
    return {f"SLURM_{name}": value for name, value in names.items()}


@pytest.mark.parametrize(
    ("variables", "widely"),
    [
        ({}, False),
        ({"LOCAL_WORLD_SIZE": 2}, False),
        ({"LOCAL_WORLD_SIZE": 1}, True),
        ({"LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}, True),
        (beneath_a_wrapper(nodes=2), True),
        (beneath_a_wrapper(nodes=1) | {"MASTER_ADDR": "127.0.0.2"}, False),
    ],
)
def test_rank_0_listens_widely_only_for_other_machines(gpu, monkeypatch, variables, widely):
    port = free_port()
    for name, value in (torch_like(0, port=port) | variables).items():
        monkeypatch.setenv(name, str(value))
    answers = []

    def listens(address):
        with socket.socket() as call:
            return call.connect_ex((address, port + 1)) == 0

    def look_and_interrupt():
        if eventually(lambda: listens("127.0.0.1")):
            answers.append(listens("127.0.0.2"))
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=look_and_interrupt).start()
        tenure.Communicator.from_environment(gpu, start_timeout=60)
    signal.signal(signal.SIGINT, previous)
    assert answers == [widely]


def test_a_start_on_loopback_that_times_out_says_how_to_admit_other_machines(gpu, monkeypatch):
    for name, value in torch_like(0, port=free_port()).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tenure.Unavailable, match=r"other machines.*LOCAL_WORLD_SIZE"):
        tenure.Communicator.from_environment(gpu, start_timeout=0.05)


def test_strangers_are_sent_nothing_and_hold_nobody_up():
    with strangers(9) as (port, listeners):
        for listener in listeners[2:]:
            listener.close()
        ended = threading.Event()

        def pester():
            while not ended.wait(0.02):
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", port + 2)) as call,
                ):
                    call.sendall(b"GET / HTTP/1.1\r\n" * 1000)

        threading.Thread(target=pester).start()
        try:
            outputs = run_ranks(SUM, [torch_like(rank, port=port) for rank in range(2)])
        finally:
            ended.set()
        assert outputs == ["0 0 [3]", "1 1 [3]"]
        with listeners[1].accept()[0] as visit:
            assert visit.recv(1) == b""


def test_a_start_that_times_out_says_who_is_missing(gpu, monkeypatch):
    port = free_port()
    for rank, words in [(0, "2 of 3 ranks did not reach .*: 1, 2"), (2, "2 did not find rank 0")]:
        for name, value in torch_like(rank, 3, port).items():
            monkeypatch.setenv(name, value)
        began = time.monotonic()
        with pytest.raises(tenure.Unavailable, match=words):
            tenure.Communicator.from_environment(gpu, start_timeout=0.05)
        assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "0"}, "RANK is set, but WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is set, but RANK is not"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is '2', but must be a number from 0 to 1"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        (torch_like(0, port=70000), "MASTER_PORT is '70000'"),
    ],
)
def test_wrong_variables_are_named(gpu, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tenure.UsageError, match=words):
        tenure.Communicator.from_environment(gpu)


def test_a_batch_script_is_a_world_of_one(gpu, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert tenure.Communicator.from_environment(gpu).size == 1


def test_an_id_a_borrowed_one_and_a_group_that_raises(gpu):
    own = tenure.Communicator.join(gpu, tenure.Communicator.create_id(), 0, 1)
    world = tenure.Communicator.borrow(gpu, own.native(), owner=own)
    stream = gpu.create_stream()
    x, y = upload(gpu, np.ones(2, np.float32)), upload(gpu, np.zeros(2, np.float32))
    with pytest.raises(tenure.UsageError, match=r"'mean'.*average"), world.group():
        world.all_reduce(stream, y, x)
        world.all_reduce(stream, x, reduction="mean")
    stream.synchronize()
    assert np.from_dlpack(y, device="cpu", copy=True).tolist() == [0, 0]
    with pytest.raises(tenure.UsageError, match="3 bytes"):
        tenure.Communicator.join(gpu, b"abc", 0, 1)


def test_a_group_can_end_on_another_thread(gpu):
    world = tenure.Communicator.from_environment(gpu)
    stream = gpu.create_stream()
    x, y = upload(gpu, np.ones(2, np.float32)), upload(gpu, np.zeros(2, np.float32))

    def suspended():
        with world.group():
            yield

    next(generator := suspended())
    (other := threading.Thread(target=generator.close)).start()
    other.join()
    world.all_reduce(stream, y, x)
    stream.synchronize()
    assert np.from_dlpack(y, device="cpu", copy=True).tolist() == [1, 1]


def test_ctrl_c_ends_a_start_which_then_stops_listening(gpu, monkeypatch):
    port = free_port()
    for name, value in torch_like(0, port=port).items():
        monkeypatch.setenv(name, value)

    def listens():
        with socket.socket() as call:
            return call.connect_ex(("127.0.0.1", port + 1)) == 0

    def interrupt():
        if eventually(listens):
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        tenure.Communicator.from_environment(gpu, start_timeout=60)
    signal.signal(signal.SIGINT, previous)
    assert eventually(lambda: not listens())


def test_ctrl_c_ends_a_split_and_with_it_the_communicator(tmp_path):
    body = """
        import signal, threading
        from helpers import eventually
        done = os.environ["DONE"]
        if world.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
                world.split(0)
            except KeyboardInterrupt:
                try:
                    world.all_reduce(stream, up(1))
                except tenure.DeviceError as error:
                    print("aborted" in str(error))
            open(done, "w").close()
        assert eventually(lambda: os.path.exists(done))
    """
    port = free_port()
    environments = [torch_like(rank, port=port) | {"DONE": tmp_path / "done"} for rank in range(2)]
    assert run_ranks(START + textwrap.dedent(body), environments) == ["True", ""]


def test_a_rank_that_leaves_raises_in_the_others_synchronize():
    body = """
        from helpers import SIMULATED
        hasty = tenure.Communicator.from_environment(gpu, timeout=1.5 if SIMULATED else 3)
        x = up(1)
        hasty.all_reduce(stream, x)
        assert down(x) == [2]
        if world.rank == 0:
            tenure.set_error_handler(lambda error: None)
            try:
                hasty.all_reduce(stream, x)
                stream.synchronize()
            except tenure.DeviceError as error:
                print(str(error).split(":")[0])
    """
    port = free_port()
    environments = [torch_like(rank, port=port) for rank in range(2)]
    outputs = run_ranks(START + textwrap.dedent(body), environments)
    assert outputs == ["a communicator has failed", ""]


@pytest.mark.parametrize("shares", [0, 1])
def test_aborting_a_split_fails_its_parent_only_if_they_share_resources(shares):
    body = """
        import time
        x = up(world.rank + 1)
        world.all_reduce(stream, up(0))
        stream.synchronize()
        part = world.split(0)
        part.abort()
        time.sleep(0.3)
        try:
            world.all_reduce(stream, x)
            print(down(x))
        except tenure.DeviceError as error:
            print("NCCL_COMM_SPLIT_SHARE_RESOURCES" in str(error))
    """
    variables = {"NCCL_COMM_SPLIT_SHARE_RESOURCES": shares}
    port = free_port()
    environments = [torch_like(rank, port=port) | variables for rank in range(2)]
    outputs = run_ranks(START + textwrap.dedent(body), environments)
    assert outputs == ["True" if shares else "[3]"] * 2


def test_without_nccl_the_error_says_what_to_install(tmp_path):
    source = """
        import tenure
        gpu = tenure.Device.cuda(0)
        gpu.create_stream().synchronize()
        try:
            tenure.Communicator.from_environment(gpu)
        except tenure.Unavailable as error:
            print(error)
    """
    assert "pip install nvidia-nccl" in run_script(source, TENURE_NCCL_LIBRARY=str(tmp_path / "no"))


def test_pytorchs_tensors_and_its_copy_of_nccl_are_used(real_gpu):
    torch = framework("torch")
    world = tenure.Communicator.from_environment(real_gpu)
    x = torch.ones(4, device="cuda", dtype=torch.bfloat16)
    y = torch.empty_like(x)
    world.all_reduce(tenure.current_stream(x), y, x * 2)
    assert y.tolist() == [2] * 4
    with open("/proc/self/maps") as maps:
        assert len({line.split()[-1] for line in maps if "libnccl.so" in line}) == 1


def test_a_channels_last_gradient_is_reduced(real_gpu):
    torch = framework("torch")
    world = tenure.Communicator.from_environment(real_gpu)
    x = torch.randn(2, 3, 4, 5, device="cuda")
    gradient, out = x.to(memory_format=torch.channels_last), torch.empty_like(x)
    world.all_reduce(tenure.current_stream(x), gradient)
    world.all_reduce(tenure.current_stream(x), out, gradient)
    assert torch.equal(gradient, x)
    assert torch.equal(out, x)
